//! What must hold for any delta and any gzip stream, for the fuzz targets and the tests.

use std::io;

use super::gzip::{Joiner, Segments, describe, pack};
use super::{BaseSet, Delta, Workspace, gzip};
use crate::oci::{Algorithm, Digest};
use crate::util::scratch::Scratch;

pub struct InMemory;

impl Workspace for InMemory {
    fn scratch(&self) -> io::Result<Box<dyn Scratch>> {
        Ok(Box::new(Vec::new()))
    }

    fn report(&self, _stage: &str, done: u64, total: u64) -> io::Result<()> {
        assert!(done <= total);
        Ok(())
    }
}

pub fn base_set(contents: &[&[u8]]) -> BaseSet {
    let mut bases = BaseSet::new(&InMemory).unwrap();
    for &content in contents {
        bases
            .add(&Digest::of(Algorithm::Sha256, content), &"r.test/app:1".parse().unwrap(), content)
            .unwrap();
    }
    bases
}

/// The base of the deltas in `fuzz/seeds`.
pub fn seed_base() -> Vec<u8> {
    (0..1500_u32).flat_map(|number| format!("{} ", number * number).into_bytes()).collect()
}

/// A delta, given without its checksum, is refused or gives a layer of the size that it states.
pub fn delta(bytes: &[u8]) {
    let Ok(delta) = Delta::seal(Box::new(bytes.to_vec())) else { return };
    let mut layer = Vec::new();
    let is_rebuilt = delta.rebuild(&base_set(&[&seed_base()]), &InMemory, &mut layer).is_ok();
    assert!(
        layer.len() as u64 <= delta.header.size && (!is_rebuilt || layer.len() as u64 == delta.header.size)
    );
}

/// Whatever can be taken apart is put together again bit for bit, whichever predictor is used.
pub fn gzip(bytes: &[u8]) {
    let Ok(segments) = Segments::new(bytes).collect::<Result<Vec<_>, _>>() else { return };
    let content: Vec<u8> = segments.iter().flat_map(|segment| segment.content()).copied().collect();
    let (mut packed, mut offset) = (Vec::new(), 0);
    let mut joiner = Joiner::new(&mut packed, bytes.len() as u64);
    for segment in &segments {
        let recipe = describe(segment, content.len() % gzip::PREDICTORS.len()).unwrap();
        joiner.append(pack(&recipe, &content, offset).unwrap()).unwrap();
        offset += segment.content().len() as u64;
    }
    joiner.finish().unwrap();
    assert!(packed == bytes);
}
