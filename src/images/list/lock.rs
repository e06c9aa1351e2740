//! A lock file: a plain list of `NAME:TAG@DIGEST`, with what else it takes to repeat an export in its comments.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::entry::{Chart, ChartOrigin, File, Location, Source};
use super::{ImageList, image_name, is_blank};
use crate::images::{NamedImage, Platforms};
use crate::oci::excerpt;

const HEADING: &str = "pullgate lock";
const FORMAT: &str = "1";
const LEFT_OUT: &str = "left out:";

/// How an image that no registry has was made.
pub enum Origin {
    Chart(Location),
    /// With its title.
    File(String, Location),
}

impl Origin {
    pub fn has_query(&self) -> bool {
        matches!(self, Self::Chart(Location::Url(url)) | Self::File(_, Location::Url(url)) if url.query().is_some())
    }
}

fn comment(line: &str) -> &str {
    line.split_once('#').map_or("", |(_, comment)| comment.trim_matches(is_blank))
}

fn format_of(text: &str) -> Option<&str> {
    text.lines()
        .find_map(|line| comment(line).strip_prefix(HEADING))
        .map(str::trim)
        .filter(|it| it.parse::<u32>().is_ok())
}

pub fn is_lock(text: &str) -> bool {
    format_of(text).is_some()
}

/// Paths are written relative to `directory` where they lie within it.
pub fn write<'a>(
    images: impl Iterator<Item = (&'a NamedImage, Option<&'a Origin>)>,
    left_out: impl Iterator<Item = &'a str>,
    directory: &Path,
) -> String {
    let directory = directory.canonicalize().unwrap_or_default();
    let show = |location: &Location| match location {
        Location::Url(url) => url.to_string(),
        Location::Path(path) => {
            let path = path.canonicalize().unwrap_or(path.clone());
            path.strip_prefix(&directory).unwrap_or(&path).display().to_string()
        }
    };
    let mut text = format!("# {HEADING} {FORMAT}\n");
    left_out.for_each(|name| _ = writeln!(text, "# {LEFT_OUT} {name}"));
    for (image, origin) in images {
        let _ = match (origin, &image.options.platforms) {
            (Some(Origin::Chart(location)), _) => writeln!(text, "{image} # chart: {}", show(location)),
            (Some(Origin::File(title, location)), _) => {
                writeln!(text, "{image} # file: {title} from: {}", show(location))
            }
            (None, Some(Platforms::Only(platforms))) if !platforms.is_empty() => {
                let platforms: Vec<_> = platforms.iter().map(ToString::to_string).collect();
                writeln!(text, "{image} # platforms: {}", platforms.join(","))
            }
            (None, _) => writeln!(text, "{image}"),
        };
        for attachment in image.options.attachments.iter().flatten() {
            let _ = writeln!(text, "  {attachment} # attached");
        }
    }
    text
}

pub fn parse(text: &str, directory: &Path) -> Result<ImageList> {
    let format = format_of(text).unwrap_or_default();
    ensure!(
        format == FORMAT,
        "it is a lock file of format {}, and this pullgate reads format {FORMAT}",
        excerpt(format)
    );
    let (mut sources, whole_lines) = (Vec::new(), text.lines().collect::<Vec<_>>());
    for (number, name) in super::lines(text) {
        add_line(&mut sources, name, comment(whole_lines[number - 1]), directory)
            .with_context(|| format!("line {number}"))?;
    }
    let left_out = whole_lines.iter().filter_map(|line| comment(line).strip_prefix(LEFT_OUT));
    let warnings: Vec<_> =
        left_out.map(|name| format!("{} was left out when this was written", excerpt(name.trim()))).collect();
    Ok(ImageList {
        entries: sources.into_iter().map(Into::into).collect(),
        is_incomplete: !warnings.is_empty(),
        warnings,
    })
}

fn add_line(sources: &mut Vec<Source>, name: &str, comment: &str, directory: &Path) -> Result<()> {
    let mut image = image_name(name)?;
    let (key, value) = comment.split_once(':').map_or((comment, ""), |(key, value)| (key, value.trim()));
    let source = match &*key.to_ascii_lowercase() {
        "attached" => match sources.last_mut() {
            Some(Source::Image(subject)) if subject.name.name == image.name.name => {
                subject.options.attachments.get_or_insert_default().push(image);
                return Ok(());
            }
            _ => bail!("this is attached to an image that is not listed above it"),
        },
        "chart" => {
            let origin = ChartOrigin::Archive(Location::new(value, directory)?);
            Source::Chart(Chart { image, origin, version: None, rendering: None })
        }
        "file" => {
            let (title, location) =
                value.split_once(" from: ").context("it does not say where the file is from")?;
            Source::File(File { image, title: title.into(), location: Location::new(location, directory)? })
        }
        // A line that someone has added is an ordinary name.
        _ if image.exact().reference.digest().is_none() => Source::Image(image),
        key => {
            let platforms = if key == "platforms" { value.parse()? } else { Platforms::Only(Vec::new()) };
            (image.options.platforms, image.options.attachments) = (Some(platforms), Some(Vec::new()));
            Source::Image(image)
        }
    };
    sources.push(source);
    Ok(())
}
