//! The unpacked layers that a delta may be made from, and a sparse index of their content.
//!
//! The index holds *anchors*: places that are chosen by the bytes just before them, and so are the same wherever a
//! file has moved and whatever it is called. They tell which pages of the bases a piece of the new layer resembles.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::ops::Range;

use super::Workspace;
use super::file::Base;
use crate::oci::{Digest, ImageName};
use crate::util::scratch::{Scratch, append, bytes_at};

const PAGE_BYTES: u64 = 64 << 10;
/// 128 MiB of slots, half of them used. Larger bases get fewer anchors in each page.
const MAX_ANCHORS: u64 = 8 << 20;
const MIN_ANCHOR_SPACING: u64 = 128;
/// Code that has changed throughout has few anchors left, but lies beside pages that have some.
const MAX_NEIGHBOURS: u64 = 8;

/// A page's number, over all bases. Each base starts a new page.
pub type Page = u32;

pub struct BaseSet {
    content: Box<dyn Scratch>,
    /// Each with its offset in `content`. Of several with the same content, the first is used.
    pub(super) bases: Vec<(Base, u64)>,
}

impl BaseSet {
    pub fn new(workspace: &dyn Workspace) -> io::Result<Self> {
        Ok(Self { content: workspace.scratch()?, bases: Vec::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.bases.is_empty()
    }

    /// After a failure the others are still usable.
    pub fn add(&mut self, digest: &Digest, image: &ImageName, unpacked: impl Read) -> io::Result<()> {
        let padding = self.content.size().next_multiple_of(PAGE_BYTES) - self.content.size();
        self.content.write_all(&vec![0; padding as usize])?;
        let start = self.content.size();
        let unpacked_size = append(unpacked, &mut *self.content)?;
        self.bases.push((Base { digest: digest.clone(), unpacked_size, image: image.clone() }, start));
        Ok(())
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.bases.iter().any(|(base, _)| base.digest == *digest)
    }

    /// Of the temporary file.
    pub fn size(&self) -> u64 {
        self.content.size()
    }

    /// Reads from the bases that a delta lists, as if they stood one after another.
    pub(super) fn read_at(&self, listed: &[usize], mut offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        for (base, start) in listed.iter().map(|&index| &self.bases[index]) {
            if offset.saturating_add(buffer.len() as u64) <= base.unpacked_size {
                return self.content.read_at(start + offset, buffer);
            }
            let Some(rest) = offset.checked_sub(base.unpacked_size) else { break };
            offset = rest;
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "a stretch lies outside the bases"))
    }

    /// The index of the base that has this page, and the page's bytes within that base.
    pub(super) fn locate(&self, page: Page) -> Option<(usize, Range<u64>)> {
        let offset = u64::from(page) * PAGE_BYTES;
        let index = self.bases.partition_point(|(_, start)| *start <= offset).checked_sub(1)?;
        let (base, start) = &self.bases[index];
        Some((index, offset - start..base.unpacked_size.min(offset - start + PAGE_BYTES)))
            .filter(|it| !it.1.is_empty())
    }

    pub(super) fn anchors(&self) -> io::Result<Anchors> {
        let size = self.content.size();
        let spacing = (size / MAX_ANCHORS).max(MIN_ANCHOR_SPACING).next_power_of_two();
        let slots = vec![0; (2 * size / spacing).clamp(1024, 2 * MAX_ANCHORS).next_power_of_two() as usize];
        let mut anchors = Anchors { slots, spacing };
        for page in 0..size.div_ceil(PAGE_BYTES) as Page {
            let Some((_, range)) = self.locate(page) else { continue };
            let bytes =
                bytes_at(&*self.content, u64::from(page) * PAGE_BYTES, (range.end - range.start) as usize)?;
            hashes(&bytes, spacing).for_each(|hash| anchors.add(hash, page));
        }
        Ok(anchors)
    }

    /// At most `bytes` of pages to compare a piece with: those with the most `hits`, and then their neighbours.
    pub(super) fn pages_near(
        &self,
        hits: HashMap<Page, u32>,
        listed: &[usize],
        bytes: usize,
    ) -> BTreeSet<Page> {
        let is_listed = |page: &Page| self.locate(*page).is_some_and(|(base, _)| listed.contains(&base));
        let mut ranked: Vec<_> = hits.into_iter().filter(|(page, _)| is_listed(page)).collect();
        ranked.sort_unstable_by_key(|&(page, hits)| (std::cmp::Reverse(hits), page));
        // A stray hit is not worth a well-matched page's neighbour.
        let mut wanted: Vec<(u64, Page)> = Vec::new();
        for (page, hits) in ranked {
            let reach = MAX_NEIGHBOURS.min(hits.ilog2().into()) as i32;
            let around = (-reach..=reach)
                .filter_map(|step| Some((step.unsigned_abs(), page.checked_add_signed(step)?)));
            wanted.extend(around.map(|(distance, page)| ((u64::from(hits) * 256) >> (2 * distance), page)));
        }
        wanted.sort_by_key(|&(worth, _)| std::cmp::Reverse(worth));
        let mut pages = BTreeSet::new();
        for page in wanted.into_iter().map(|(_, page)| page).filter(is_listed) {
            if pages.len() < bytes / PAGE_BYTES as usize {
                pages.insert(page);
            }
        }
        pages
    }
}

/// A hash table without overflow. Each slot has part of an anchor's hash, and one more than its page.
pub struct Anchors {
    slots: Vec<u64>,
    spacing: u64,
}

/// The hashes of the anchors in `bytes`. Each depends on the 32 bytes before it.
fn hashes(bytes: &[u8], spacing: u64) -> impl Iterator<Item = u64> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (mut rolling, mut last, limit) = (0_u64, 0, u64::MAX / spacing);
    bytes.iter().filter_map(move |&byte| {
        rolling = (rolling << 2).wrapping_add((u64::from(byte) + 1).wrapping_mul(ODD));
        // A run of one byte would be all anchors or none.
        (rolling.wrapping_mul(ODD) < limit && std::mem::replace(&mut last, rolling) != rolling)
            .then(|| (rolling ^ rolling >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9))
    })
}

impl Anchors {
    fn places(&self, hash: u64) -> impl Iterator<Item = usize> + use<> {
        let first = (hash >> 32) as usize & (self.slots.len() - 1);
        (0..4).map(move |step| first ^ step)
    }

    fn add(&mut self, hash: u64, page: Page) {
        let place = self
            .places(hash)
            .find(|&place| self.slots[place] == 0 || self.slots[place] >> 32 == hash << 32 >> 32);
        if let Some(place) = place.filter(|&place| self.slots[place] == 0) {
            self.slots[place] = hash << 32 | (u64::from(page) + 1);
        }
    }

    /// How many of the anchors in `piece` each page has, and how many anchors there are.
    pub fn hits(&self, piece: &[u8]) -> (HashMap<Page, u32>, u64) {
        let (mut hits, mut count) = (HashMap::new(), 0);
        for hash in hashes(piece, self.spacing) {
            let mut slots = self.places(hash).map(|place| self.slots[place]);
            if let Some(slot) = slots.find(|&slot| slot != 0 && slot >> 32 == hash << 32 >> 32) {
                *hits.entry(slot as Page - 1).or_default() += 1;
            }
            count += 1;
        }
        (hits, count)
    }
}
