//! Repeats a measurement so that noise falls on all contenders alike.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;
use testkit::MIB;

use crate::contender::Contender;

/// One figure for each contender measured.
pub type Figures = BTreeMap<Contender, f64>;

/// Gives the contenders up to `rounds` turns each, with another going first each time, and returns the median of
/// each of the `N` things that a turn measures. Every turn's figures go to stderr, to show the spread.
pub fn medians<const N: usize>(
    contenders: &[Contender],
    rounds: usize,
    measure: impl FnMut(Contender) -> [f64; N],
) -> [Figures; N] {
    medians_within(Duration::from_secs(8), contenders, rounds, measure)
}

/// A contender whose turns have taken the time `allowed` gets no more. `docker-registry` gets less: it is slow,
/// and no target depends on it.
pub fn medians_within<const N: usize>(
    allowed: Duration,
    contenders: &[Contender],
    rounds: usize,
    mut measure: impl FnMut(Contender) -> [f64; N],
) -> [Figures; N] {
    let time_allowed =
        |contender| if contender == Contender::DockerRegistry { Duration::from_secs(3) } else { allowed };
    let mut results = BTreeMap::<Contender, (Duration, Vec<[f64; N]>)>::new();
    for round in 0..rounds {
        for &contender in contenders.iter().cycle().skip(round).take(contenders.len()) {
            let (spent, samples) = results.entry(contender).or_default();
            if *spent < time_allowed(contender) {
                let started = Instant::now();
                let sample = measure(contender);
                *spent += started.elapsed();
                eprintln!("  {:<16} {sample:.3?}", contender.name());
                samples.push(sample);
            }
        }
    }
    std::array::from_fn(|index| {
        let median =
            |samples: &[[f64; N]]| quantile(samples.iter().map(|sample| sample[index]).collect(), 0.5);
        results.iter().map(|(&contender, (_, samples))| (contender, median(samples))).collect()
    })
}

/// Interpolates between the two nearest values.
pub fn quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = fraction * (values.len() - 1) as f64;
    let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

/// How long `work` takes, in seconds.
pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// Readies the memory that `bytes` of new files will take in the page cache. A virtual machine's host may have
/// taken idle memory back, and whoever touches it first pays seconds per GiB. The host takes only whole free blocks of
/// 2 MiB, so single pages between the blocks stay in use until the next call. Each block has one aligned MiB, which
/// is what a large write takes at a time.
pub fn ready_page_cache(bytes: usize) {
    static SPACERS: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());
    let touched = |length| MmapOptions::new().len(length).populate().map_anon().unwrap();
    let mut spacers = SPACERS.lock();
    spacers.clear();
    let blocks: Vec<_>;
    (blocks, *spacers) =
        (0..(bytes + bytes / 8) / MIB + 64).map(|_| (touched(2 * MIB - 4096), touched(1))).unzip();
    drop(blocks);
}
