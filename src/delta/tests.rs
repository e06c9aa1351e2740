use std::io::{Read, Write};

use flate2::{Compression, GzBuilder};
use proptest::prelude::*;
use proptest::sample::Index;
use testkit::{MIB, assert_mentions, seeded_bytes, source_files};

use super::file::{Header, write_record};
use super::invariants::{self, InMemory, base_set, seed_base};
use super::patch::{self, PIECE_BYTES, Stretch};
use super::{Base, BaseSet, Delta, Differ};
use crate::oci::{Algorithm, Digest};

fn text(files: usize, version: usize) -> Vec<u8> {
    source_files(files, version).into_iter().flat_map(|(_, bytes)| bytes).collect()
}

/// One member, with a flush after each `block` bytes.
fn gzip(content: &[u8], level: u32, block: usize) -> Vec<u8> {
    let builder = GzBuilder::new().filename("layer.tar").comment("a comment").extra(*b"AB\x00\x00");
    let mut encoder = builder.write(Vec::new(), Compression::new(level));
    content.chunks(block).for_each(|chunk| encoder.write_all(chunk).and_then(|()| encoder.flush()).unwrap());
    encoder.finish().unwrap()
}

fn create(bases: &BaseSet, layer: &[u8]) -> anyhow::Result<Delta> {
    Differ::new(bases)?.create(&Digest::of(Algorithm::Sha256, layer), layer.len() as u64, layer, &InMemory)
}

fn bytes_of(delta: &Delta) -> Vec<u8> {
    let mut bytes = Vec::new();
    delta.reader().read_to_end(&mut bytes).unwrap();
    bytes
}

fn rebuild(file: Vec<u8>, bases: &BaseSet) -> anyhow::Result<Vec<u8>> {
    let mut layer = Vec::new();
    Delta::open(Box::new(file))?.rebuild(bases, &InMemory, &mut layer).map(|()| layer)
}

/// Returns the delta's size. The far side has the bases in another order, and one more.
#[track_caller]
fn round_trip(bases: &[&[u8]], layer: &[u8]) -> usize {
    let file = bytes_of(&create(&base_set(bases), layer).unwrap());
    let far: Vec<&[u8]> = [&b"another layer"[..]].into_iter().chain(bases.iter().rev().copied()).collect();
    assert!(rebuild(file.clone(), &base_set(&far)).unwrap() == layer);
    file.len()
}

#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, words: &str) {
    assert_mentions(&format!("{:#}", result.err().expect("it was accepted")), &[words]);
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 24, ..crate::invariants::seeded() })]

    #[test]
    fn an_edited_layer_is_rebuilt_exactly(
        edits in prop::collection::vec((any::<Index>(), 0..300_usize, prop::collection::vec(any::<u8>(), 0..40)), 0..6),
        (turn, split) in any::<(Index, Index)>(),
        level in prop::option::of(0..=9_u32),
        block in 5000..60_000_usize,
    ) {
        let old = text(3, 0);
        let mut new = old.clone();
        new.rotate_left(turn.index(old.len()));
        for (at, removed, inserted) in edits {
            let at = at.index(new.len() - removed);
            new.splice(at..at + removed, inserted);
        }
        let (first, second) = old.split_at(split.index(old.len()));
        round_trip(&[first, second], &level.map_or(new.clone(), |level| gzip(&new, level, block)));
    }

    #[test]
    fn any_gzip_stream_is_put_together_again(
        members in prop::collection::vec((0..20_000_usize, 0..3_usize, 0..=9_u32, 100..30_000_usize), 1..4),
        padding in 0..600_usize,
    ) {
        let kinds = [text(4, 0), vec![0; 20_000], seeded_bytes("noise", 20_000)];
        let pack = |&(length, kind, level, block): &(usize, usize, u32, usize)| gzip(&kinds[kind][..length], level, block);
        let stream: Vec<u8> = members.iter().flat_map(pack).chain(vec![0; padding]).collect();
        prop_assert!(super::gzip::Segments::new(&stream[..]).all(|segment| segment.is_ok()));
        invariants::gzip(&stream);
    }
}

#[test]
fn a_block_that_is_longer_than_a_segment_and_a_flood_of_members_are_put_together_again() {
    let long = gzip(&vec![7; 7 * MIB], 9, usize::MAX);
    let many: Vec<u8> =
        (0..1500).flat_map(|number| gzip(format!("file {number}").as_bytes(), 6, 99)).collect();
    for stream in [long, many] {
        assert!(super::gzip::Segments::new(&stream[..]).map(Result::unwrap).count() > 1);
        invariants::gzip(&stream);
    }
}

#[test]
fn content_is_found_across_pieces_and_bases_and_an_unrelated_base_is_not_needed() {
    let [one, other, unrelated] = [("one", PIECE_BYTES), ("other", 300_000), ("unrelated", 300_000)];
    let [one, other, unrelated] = [one, other, unrelated].map(|(seed, size)| seeded_bytes(seed, size));
    let layer = [&other[..], b"new", &one].concat();
    let delta = create(&base_set(&[&one, &unrelated, &other]), &layer).unwrap();
    assert!(delta.size() < 2000, "{}", delta.size());
    assert!(rebuild(bytes_of(&delta), &base_set(&[&other, &one])).unwrap() == layer);
}

#[test]
fn addresses_that_have_all_moved_cost_little() {
    let code = |shift: u32| {
        let noise = seeded_bytes("code", 256 << 10);
        let move_address = |(at, word): (usize, &[u8; 4])| {
            u32::from_le_bytes(*word).wrapping_add(if at % 16 == 0 { shift } else { 0 }).to_le_bytes()
        };
        noise.as_chunks().0.iter().enumerate().flat_map(move_address).collect::<Vec<u8>>()
    };
    let size = round_trip(&[&code(0)], &code(0x1234));
    assert!(size < 2000, "{size}");
}

#[test]
fn a_layer_that_is_better_sent_whole_says_why() {
    let old = text(3, 0);
    let bases = base_set(&[&old]);
    assert_refused(create(&bases, &zstd::bulk::compress(&old, 3).unwrap()), "zstd");
    assert_refused(create(&bases, &seeded_bytes("other", 50_000)), "too little in common");
    assert_refused(
        create(&bases, &[&old[..3000], &seeded_bytes("other", 50_000)].concat()),
        "less than a tenth",
    );
    assert_refused(create(&bases, &gzip(&old, 6, MIB)[..5000]), "cut short");
    let wrong = Differ::new(&bases).unwrap().create(
        &Digest::of(Algorithm::Sha256, b""),
        old.len() as u64,
        &old[..],
        &InMemory,
    );
    assert_refused(wrong, "cannot be rebuilt exactly");
}

#[test]
fn any_damaged_byte_is_refused_before_any_work() {
    let (old, bases) = (seed_base(), base_set(&[&seed_base()]));
    let file = bytes_of(&create(&bases, &gzip(&old[100..], 6, MIB)).unwrap());
    for at in 0..file.len() {
        let mut damaged = file.clone();
        damaged[at] ^= 0x10;
        assert_refused(Delta::open(Box::new(damaged)), "checksum");
        assert!(Delta::open(Box::new(file[..at].to_vec())).is_err());
    }
}

/// A delta from the seeds' base, with a right checksum.
fn forged(change: impl FnOnce(&mut Header), records: &[Vec<u8>]) -> anyhow::Result<Vec<u8>> {
    let old = seed_base();
    let (digest, size) = (Digest::of(Algorithm::Sha256, &old), old.len() as u64);
    let base = Base { digest: digest.clone(), unpacked_size: size, image: "r.test/app:1".parse()? };
    let mut header = Header { digest, size, unpacked_size: size, gzip: false, bases: vec![base] };
    change(&mut header);
    let mut file = Vec::new();
    [serde_json::to_vec(&header)?].iter().chain(records).try_for_each(|it| write_record(&mut file, it))?;
    rebuild(bytes_of(&Delta::seal(Box::new(file))?), &base_set(&[&old]))
}

#[test]
fn a_forged_delta_is_refused_by_its_limits() {
    let old = seed_base();
    let copy = |source| {
        patch::write(&old, [(Stretch { at: 0, source, length: old.len() }, &old[..])].into_iter()).unwrap()
    };
    assert!(forged(|_| {}, &[copy(0)]).unwrap() == old);
    assert_refused(forged(|_| {}, &[copy(1)]), "outside the bases");
    assert_refused(forged(|_| {}, &[copy(0), copy(0)]), "stated length");
    assert_refused(forged(|it| it.unpacked_size = u64::MAX, &[]), "expands");
    assert_refused(forged(|it| it.unpacked_size = 17 << 20, &[]), "expands");
    assert_refused(forged(|it| (it.gzip, it.size) = (true, 1 << 40), &[]), "far larger");
    assert_refused(forged(|it| it.bases.push(it.bases[0].clone()), &[]), "twice");
    let claim = |it: &mut Header| (it.bases[0].unpacked_size, it.unpacked_size) = (1 << 50, 1 << 50);
    assert_refused(forged(claim, &[]), "another size");
    let bomb = patch::write(&vec![0; PIECE_BYTES], std::iter::empty()).unwrap();
    assert_refused(forged(|_| {}, &[bomb]), "over its limit");
    let empty = super::gzip::describe(&Default::default(), 0).unwrap();
    assert_refused(
        forged(|it| it.gzip = true, &[vec![copy(0)], vec![empty; 100]].concat()),
        "too many recipes",
    );
}

#[test]
fn the_fuzzers_seeds_are_deltas_that_open() {
    for seed in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/delta")).unwrap() {
        let delta = Delta::seal(Box::new(std::fs::read(seed.unwrap().path()).unwrap())).unwrap();
        let layer = rebuild(bytes_of(&delta), &base_set(&[&seed_base()])).unwrap();
        assert_eq!(Digest::of(Algorithm::Sha256, &layer), delta.header.digest);
    }
}
