//! What a server costs, summed over its process and all their descendants.

use std::fs;

pub struct ProcessTree(pub u32);

impl ProcessTree {
    /// User and system time in seconds, threads that have ended included. These are the scheduler's own clocks,
    /// where `/proc` would round to 10 ms.
    pub fn cpu(&self) -> f64 {
        self.pids().into_iter().map(cpu_seconds).sum()
    }

    /// The sum of each process's peak resident memory, in MiB. Pages that processes share count once for each,
    /// which is to nginx's disadvantage.
    pub fn peak_memory(&self) -> f64 {
        self.mebibytes("status", "VmHWM:")
    }

    /// Resident memory now, in MiB, with shared pages divided among those who share them.
    pub fn proportional_memory(&self) -> f64 {
        self.mebibytes("smaps_rollup", "Pss:")
    }

    fn mebibytes(&self, file: &str, label: &str) -> f64 {
        let kibibytes =
            |pid| proc_field(&format!("/proc/{pid}/{file}"), label).expect("the server has ended");
        self.pids().into_iter().map(kibibytes).sum::<u64>() as f64 / 1024.0
    }

    fn pids(&self) -> Vec<u32> {
        let parents: Vec<(u32, u64)> = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter_map(|pid| Some((pid, proc_field(&format!("/proc/{pid}/status"), "PPid:")?)))
            .collect();
        let (mut tree, mut unvisited) = (Vec::new(), vec![self.0]);
        while let Some(pid) = unvisited.pop() {
            tree.push(pid);
            unvisited.extend(
                parents.iter().filter(|(_, parent)| *parent == u64::from(pid)).map(|(child, _)| child),
            );
        }
        tree
    }
}

#[allow(unsafe_code)]
fn cpu_seconds(pid: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the local variable that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    assert!(read, "the server has ended");
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The time that the whole machine has spent in user code, the kernel and interrupts, over its number of cores.
pub fn busy_seconds_per_core() -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let ticks = |column| stat.split_whitespace().nth(column).unwrap().parse::<f64>().unwrap();
    let cores = stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count();
    [1, 2, 3, 6, 7].map(ticks).iter().sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
        / cores as f64
}

/// The number after `label` in a file of lines such as `VmHWM: 1024 kB`.
pub fn proc_field(path: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
