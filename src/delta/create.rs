//! Makes a delta, and proves it by rebuilding the layer from it.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::bases::{Anchors, Page};
use super::file::{Header, MAX_BASES, write_record};
use super::patch::{self, PIECE_BYTES, Stretch};
use super::{BaseSet, Delta, Workspace, diff, gzip};
use crate::oci::{Digest, Hasher};
use crate::util::pipeline::map_in_order;
use crate::util::scratch::{ReadAt, Scratch, append, bytes_at, reader};

/// How much of the bases each piece is compared with.
const REGION_BYTES: usize = 24 << 20;
/// Each takes up to 150 MiB while it compares, and an export stays under 1 GiB.
const MAX_THREADS: usize = 5;
/// Of a layer's anchors, one in so many must be in the bases. Otherwise a delta would only be slow recompression.
const LEAST_OVERLAP: u64 = 50;
/// Of those that are, one in so many must be in a base for the far side to unpack it.
const LEAST_SHARE: u64 = 200;

/// Makes deltas from one set of bases.
pub struct Differ<'a> {
    bases: &'a BaseSet,
    anchors: Anchors,
}

impl<'a> Differ<'a> {
    pub fn new(bases: &'a BaseSet) -> Result<Self> {
        Ok(Self { bases, anchors: bases.anchors()? })
    }

    /// An error says why the layer is better sent whole.
    pub fn create(
        &self,
        digest: &Digest,
        size: u64,
        layer: impl Read,
        workspace: &dyn Workspace,
    ) -> Result<Delta> {
        let mut layer = BufReader::with_capacity(256 << 10, layer);
        let mut start = Vec::new();
        layer.by_ref().take(4).read_to_end(&mut start)?;
        let is_gzip = match start[..] {
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => bail!("it is packed with zstd"),
            _ => start.starts_with(&[0x1f, 0x8b]),
        };
        let (layer, mut content, mut recipes) =
            (start.chain(layer), workspace.scratch()?, workspace.scratch()?);
        match is_gzip {
            true => unpack(layer, size, &mut *content, &mut *recipes, workspace)
                .context("its gzip cannot be undone")?,
            false => drop(append(layer, &mut *content)?),
        }
        let listed = self.bases_for(&*content)?;
        let bases = listed.iter().map(|&index| self.bases.bases[index].0.clone()).collect();
        let header =
            Header { digest: digest.clone(), size, unpacked_size: content.size(), gzip: is_gzip, bases };

        let (mut file, mut done) = (workspace.scratch()?, 0);
        write_record(&mut file, &serde_json::to_vec(&header)?)?;
        let write_patch = |piece: Vec<u8>| Ok((self.patch(&piece, &listed)?, piece.len() as u64));
        map_in_order(pieces(&*content), MAX_THREADS, write_patch, |(patch, length)| {
            write_record(&mut file, &patch)?;
            ensure!(file.size() + recipes.size() <= size - size / 10, "a delta would save less than a tenth");
            done += length;
            Ok(workspace.report("comparing", done, header.unpacked_size)?)
        })?;
        append(reader(&*recipes), &mut *file)?;
        drop((content, recipes));

        let (delta, mut hasher) =
            (Delta::seal(file).context("its delta would be refused")?, Hasher::new(digest.algorithm()));
        delta.rebuild(self.bases, workspace, &mut hasher).context("it cannot be rebuilt")?;
        ensure!(hasher.digest() == *digest, "it cannot be rebuilt exactly");
        Ok(delta)
    }

    /// The indexes of the bases that are worth using, in order.
    fn bases_for(&self, content: &dyn ReadAt) -> Result<Vec<usize>> {
        let (mut by_base, mut anchors) = (HashMap::<usize, u64>::new(), 0);
        map_in_order(
            pieces(content),
            MAX_THREADS,
            |piece| Ok(self.anchors.hits(&piece)),
            |(hits, count): (HashMap<Page, u32>, u64)| {
                for (page, hits) in hits {
                    self.bases
                        .locate(page)
                        .inspect(|(base, _)| *by_base.entry(*base).or_default() += u64::from(hits));
                }
                anchors += count;
                Ok(())
            },
        )?;
        let found: u64 = by_base.values().sum();
        ensure!(found > 0 && found >= anchors / LEAST_OVERLAP, "it has too little in common with its bases");
        let useful = by_base.into_iter().filter(|(_, hits)| *hits >= found / LEAST_SHARE);
        Ok(useful.map(|(base, _)| base).collect::<BTreeSet<_>>().into_iter().take(MAX_BASES).collect())
    }

    fn patch(&self, piece: &[u8], listed: &[usize]) -> Result<Vec<u8>> {
        let pages = self.bases.pages_near(self.anchors.hits(piece).0, listed, REGION_BYTES);
        let Region { bytes, runs } = self.region(pages, listed)?;
        // What is adjacent in the region may be far apart in the bases.
        let split = |stretch: Stretch| {
            let within = stretch.source as usize..stretch.source as usize + stretch.length;
            let first = runs.partition_point(|(run, _)| run.end <= within.start);
            let (bytes, touched) =
                (&bytes, runs[first..].iter().take_while(move |(run, _)| run.start < within.end));
            touched.map(move |(run, source)| {
                let (start, end) =
                    (run.start.max(within.start), run.end.min(stretch.source as usize + stretch.length));
                let (at, source) = (stretch.at + start - within.start, source + (start - run.start) as u64);
                (Stretch { at, source, length: end - start }, &bytes[start..end])
            })
        };
        patch::write(piece, diff::stretches(piece, &bytes).into_iter().flat_map(split))
    }

    fn region(&self, pages: BTreeSet<Page>, listed: &[usize]) -> Result<Region> {
        let mut region = Region { bytes: Vec::new(), runs: Vec::new() };
        for (base, range) in pages.into_iter().filter_map(|page| self.bases.locate(page)) {
            let before = listed
                .iter()
                .take_while(|&&other| other != base)
                .map(|&it| self.bases.bases[it].0.unpacked_size);
            let (source, at) = (before.sum::<u64>() + range.start, region.bytes.len());
            region.bytes.resize(at + (range.end - range.start) as usize, 0);
            self.bases.read_at(listed, source, &mut region.bytes[at..])?;
            match region.runs.last_mut() {
                Some((run, start)) if range.start > 0 && *start + run.len() as u64 == source => {
                    run.end = region.bytes.len()
                }
                _ => region.runs.push((at..region.bytes.len(), source)),
            }
        }
        Ok(region)
    }
}

/// Some pages of the bases, one after another.
struct Region {
    bytes: Vec<u8>,
    /// Each part of `bytes` that is all of a piece in one base, with its offset in the bases.
    runs: Vec<(Range<usize>, u64)>,
}

fn pieces(content: &dyn ReadAt) -> impl Iterator<Item = Result<Vec<u8>>> {
    let length = |start: u64| (content.size() - start).min(PIECE_BYTES as u64) as usize;
    (0..content.size()).step_by(PIECE_BYTES).map(move |start| Ok(bytes_at(content, start, length(start))?))
}

fn unpack(
    layer: impl BufRead,
    size: u64,
    content: &mut dyn Scratch,
    recipes: &mut dyn Scratch,
    workspace: &dyn Workspace,
) -> Result<()> {
    let segments = gzip::with_predictors(gzip::Segments::new(layer));
    let describe = |(segment, predictor)| Ok((gzip::describe(&segment, predictor)?, segment));
    map_in_order(segments, 3 * MAX_THREADS, describe, |(recipe, segment): (Vec<u8>, gzip::Segment)| {
        content.write_all(segment.content())?;
        write_record(recipes, &recipe)?;
        // The deflate format allows a thousandfold.
        ensure!(content.size() <= (256 << 20) + size.saturating_mul(100), "it expands more than 100-fold");
        Ok(workspace.report("unpacking", segment.packed_end, size)?)
    })
}
