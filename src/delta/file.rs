//! The file of a delta: its header and records, its limits, and the rebuilding of its layer.

use std::io::{self, Read, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::gzip::{self, Joiner};
use super::patch::{self, PIECE_BYTES};
use super::{BaseSet, Workspace};
use crate::oci::{Algorithm, Digest, Hasher, ImageName};
use crate::util::pipeline::map_in_order;
use crate::util::scratch::{ReadAt, Scratch, bytes_at, reader};

pub const MAX_BASES: usize = 128;
const MAX_HEADER_BYTES: usize = 128 << 10;
const MAX_RECORD_BYTES: usize = PIECE_BYTES + (1 << 20);
pub const CHECKSUM_BYTES: u64 = 32;
/// A layer may unpack to this, and so many times its bases, and so many times the delta.
const EXPANSION: (u64, u64, u64) = (16 << 20, 4, 100);
/// So many, and one for each so many bytes. Each runs a predictor over its history, so a flood of small ones would be slow.
const RECIPES: (u64, u64) = (16, 128 << 10);
/// Each takes up to 30 MiB, and an import stays under 256.
const MAX_THREADS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Base {
    pub digest: Digest,
    pub unpacked_size: u64,
    /// An image that has it, for those who lack it.
    pub image: ImageName,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub digest: Digest,
    pub size: u64,
    pub unpacked_size: u64,
    pub gzip: bool,
    pub bases: Vec<Base>,
}

pub fn write_record(out: &mut dyn Write, record: &[u8]) -> Result<()> {
    ensure!(record.len() <= MAX_RECORD_BYTES, "a record is over the limit of {MAX_RECORD_BYTES} bytes");
    Ok(out.write_all(&[&(record.len() as u32).to_le_bytes(), record].concat())?)
}

fn read_record(input: &mut impl Read, limit: usize) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length).context("it is cut short")?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= limit, "a record is over the limit of {limit} bytes");
    let mut record = vec![0; length];
    input.read_exact(&mut record).context("it is cut short")?;
    Ok(record)
}

fn checksum(file: &dyn ReadAt, length: u64) -> io::Result<Digest> {
    let mut hasher = Hasher::new(Algorithm::Sha256);
    hasher.update_from(reader(file).take(length)).map(|_| hasher.digest())
}

/// One whose checksum is right and whose header is within the limits.
pub struct Delta {
    file: Box<dyn ReadAt>,
    pub header: Header,
}

impl Header {
    /// From the start of a delta. Nothing is checked.
    pub fn read(mut start: impl Read) -> Result<Self> {
        Ok(serde_json::from_slice(&read_record(&mut start, MAX_HEADER_BYTES)?)?)
    }
}

impl Delta {
    /// Ends a file that has a header and records.
    pub(super) fn seal(mut file: Box<dyn Scratch>) -> Result<Self> {
        let checksum = checksum(&*file, file.size())?;
        file.write_all(checksum.as_bytes())?;
        Self::open(file)
    }

    pub fn open(file: Box<dyn ReadAt>) -> Result<Self> {
        let length = file.size().checked_sub(CHECKSUM_BYTES).context("it is cut short")?;
        let is_sound =
            checksum(&*file, length)?.as_bytes() == bytes_at(&*file, length, CHECKSUM_BYTES as usize)?;
        ensure!(is_sound, "its checksum is wrong");
        let header = Header::read(reader(&*file))?;
        let Header { size, unpacked_size, gzip, bases, .. } = &header;
        ensure!(bases.len() <= MAX_BASES, "it has more than the limit of {MAX_BASES} bases");
        let is_repeated = |at: usize| bases[..at].iter().any(|other| other.digest == bases[at].digest);
        ensure!(!(0..bases.len()).any(is_repeated), "it lists a base twice");
        let (fixed, per_base_byte, per_delta_byte) = EXPANSION;
        let from_bases = bases.iter().map(|it| it.unpacked_size.saturating_mul(per_base_byte));
        let limit = from_bases.fold(fixed + length * per_delta_byte, u64::saturating_add);
        ensure!(*unpacked_size <= limit, "it expands to {unpacked_size} bytes, over its limit of {limit}");
        let most =
            if *gzip { unpacked_size.saturating_mul(2).saturating_add(1 << 20) } else { *unpacked_size };
        ensure!(*size <= most, "its layer is far larger packed than unpacked");
        Ok(Self { file, header })
    }

    pub fn size(&self) -> u64 {
        self.file.size()
    }

    pub fn reader(&self) -> impl Read {
        reader(&*self.file)
    }

    /// Writes the layer, whose digest the caller checks. `bases` has at least those of the header.
    pub fn rebuild(&self, bases: &BaseSet, workspace: &dyn Workspace, out: &mut dyn Write) -> Result<()> {
        let Header { size, unpacked_size: total, gzip, .. } = self.header;
        let find = |wanted: &Base| {
            let is_it = |(base, _): &(Base, u64)| {
                (&base.digest, base.unpacked_size) == (&wanted.digest, wanted.unpacked_size)
            };
            bases
                .bases
                .iter()
                .position(is_it)
                .with_context(|| format!("its base {} is of another size", wanted.digest))
        };
        let listed = self.header.bases.iter().map(find).collect::<Result<Vec<_>>>()?;
        let mut input = reader(&*self.file).take(self.size() - CHECKSUM_BYTES);
        read_record(&mut input, MAX_HEADER_BYTES)?;

        let (mut content, mut done) = (gzip.then(|| workspace.scratch()).transpose()?, 0);
        let lengths =
            (0..total).step_by(PIECE_BYTES).map(|start| (total - start).min(PIECE_BYTES as u64) as usize);
        let patches = lengths.map(|length| Ok((read_record(&mut input, MAX_RECORD_BYTES)?, length)));
        let read_bases = |offset, buffer: &mut [u8]| Ok(bases.read_at(&listed, offset, buffer)?);
        let apply = |(patch, length): (Vec<u8>, usize)| patch::apply(&patch, length, read_bases);
        map_in_order(patches, MAX_THREADS, apply, |piece| {
            match &mut content {
                Some(content) => content.write_all(&piece)?,
                None => out.write_all(&piece)?,
            }
            done += piece.len() as u64;
            Ok(workspace.report("patching", done, total)?)
        })?;
        let Some(content) = content else {
            ensure!(input.limit() == 0 && size == total, "it is not of its stated length");
            return Ok(());
        };

        let (mut start, mut joiner) = (0, Joiner::new(out, size));
        let mut recipes_left = RECIPES.0 + total / RECIPES.1;
        let recipes = std::iter::from_fn(|| {
            (input.limit() > 0).then(|| {
                recipes_left = recipes_left.checked_sub(1).context("it has too many recipes")?;
                let recipe = read_record(&mut input, MAX_RECORD_BYTES)?;
                let at = start;
                start += gzip::content_length(&recipe)?;
                ensure!(start <= total, "its recipes pack more than its patches give");
                Ok((recipe, at..start))
            })
        });
        let pack = |(recipe, range): (Vec<u8>, Range<u64>)| {
            Ok((gzip::pack(&recipe, &*content, range.start)?, range.end))
        };
        map_in_order(recipes, MAX_THREADS, pack, |(packed, done)| {
            joiner.append(packed)?;
            Ok(workspace.report("packing", done, total)?)
        })?;
        joiner.finish()
    }
}
