//! `sendfile` beneath hyper, which has no notion of it. All of the crate's `unsafe` is here.
//!
//! A reply's body is a memory mapping of the file, which is never read. hyper hands body slices to
//! the socket uncopied, and the socket recognises them by address and sends from the file instead.
//! Should hyper ever copy one, the right bytes still go out.
#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, stream};
use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;
use quick_cache::sync::Cache;

/// Below this, mapping costs more than copying.
const MIN_BYTES: u64 = 256 << 10;
/// How much is checked to be in memory at a time.
const WINDOW_BYTES: usize = 4 << 20;
const STAYS_IN_MEMORY: Duration = Duration::from_secs(1);

/// By inode. When many clients pull one blob, looking up its pages for each costs a twentieth of the CPU.
static SEEN_IN_MEMORY: LazyLock<Cache<(u64, Range<u64>), Instant>> = LazyLock::new(|| Cache::new(512));

/// The files that are mapped for one connection.
#[derive(Clone, Default)]
pub struct Mappings(Arc<Mutex<Vec<Region>>>);

struct Region {
    addresses: Range<usize>,
    file: Arc<File>,
    /// Where in the file the first address is.
    offset: u64,
}

/// Owned by the body's `Bytes`, because hyper's queue of them outlives the body.
struct Mapping {
    map: Mmap,
    mappings: Mappings,
    _lease: Box<dyn Any + Send>,
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    /// Runs before the unmapping, so a reused address is never mistaken for this file.
    fn drop(&mut self) {
        self.mappings.0.lock().retain(|region| region.addresses.start != self.map.as_ptr().addr());
    }
}

impl Mappings {
    /// `None` where there is no `sendfile` of the kind used here.
    pub fn new() -> Option<Self> {
        crate::util::os::HAS_SENDFILE.then(Self::default)
    }

    /// A body for `range` of `file`, or `None` if it is better copied. `lease` lives until all is sent.
    pub fn send<L: Any + Send>(
        &self,
        file: Arc<File>,
        range: Range<u64>,
        lease: L,
    ) -> Option<impl Stream<Item = io::Result<Bytes>> + use<L>> {
        let length =
            usize::try_from(range.end - range.start).ok().filter(|&length| length as u64 >= MIN_BYTES)?;
        let inode = file.metadata().ok()?.ino();
        // SAFETY: these bytes are not written to again, and the mapping is only used for its addresses.
        // If someone else truncates the file, `sendfile` comes up short, and no page is touched.
        let map = unsafe { MmapOptions::new().offset(range.start).len(length).map(&*file) }.ok()?;
        let start = map.as_ptr().addr();
        self.0.lock().push(Region {
            addresses: start..start + length,
            file: file.clone(),
            offset: range.start,
        });
        let all = Bytes::from_owner(Mapping { map, mappings: self.clone(), _lease: Box::new(lease) });

        Some(stream::try_unfold((all, file, range.start), move |(mut rest, file, offset)| async move {
            if rest.is_empty() {
                return Ok(None);
            }
            let window = rest.split_to(rest.len().min(WINDOW_BYTES));
            let next = offset + window.len() as u64;
            // `sendfile` would wait for the disk on a runtime thread.
            let key = (inode, offset..next);
            if SEEN_IN_MEMORY.get(&key).is_none_or(|seen| seen.elapsed() > STAYS_IN_MEMORY) {
                if !is_in_memory(&window) {
                    let file = file.clone();
                    crate::util::task::blocking(move || read_into_memory(&file, offset..next)).await?;
                }
                SEEN_IN_MEMORY.insert(key, Instant::now());
            }
            Ok(Some((window, (rest, file, next))))
        }))
    }

    /// The first of `slices` that is part of a mapped file: its index, the file, and its offset there.
    pub fn find(&self, slices: &[IoSlice<'_>]) -> Option<(usize, Arc<File>, u64)> {
        let regions = Some(self.0.lock()).filter(|regions| !regions.is_empty())?;
        slices.iter().enumerate().find_map(|(index, slice)| {
            let address = slice.as_ptr().addr();
            let region = regions.iter().find(|region| region.addresses.contains(&address))?;
            Some((index, region.file.clone(), region.offset + (address - region.addresses.start) as u64))
        })
    }
}

/// Sends what the socket will take of `length` bytes at `offset`.
pub fn sendfile(socket: impl AsFd, file: &File, offset: u64, length: usize) -> io::Result<usize> {
    match crate::util::os::sendfile(socket, file, offset, length)? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the stored file is shorter than it was")),
        sent => {
            crate::telemetry::metrics::METRICS.sendfile_bytes.inc_by(sent as u64);
            Ok(sent)
        }
    }
}

fn is_in_memory(window: &[u8]) -> bool {
    let page = rustix::param::page_size();
    let lead = window.as_ptr().addr() % page;
    let mut resident = vec![0_u8; (lead + window.len()).div_ceil(page)];
    let first_page = window.as_ptr().wrapping_sub(lead).cast_mut();
    // SAFETY: the pages belong to a live mapping, and `resident` has a byte for each.
    let status =
        unsafe { libc::mincore(first_page.cast(), lead + window.len(), resident.as_mut_ptr().cast()) };
    status == 0 && resident.iter().fold(1, |all, page| all & page) == 1
}

fn read_into_memory(file: &File, range: Range<u64>) -> io::Result<()> {
    let mut scratch = vec![0; 128 << 10];
    range.step_by(scratch.len()).try_for_each(|offset| file.read_at(&mut scratch, offset).map(drop))
}
