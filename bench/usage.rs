//! Reads the CPU time, the I/O and the memory use of processes from Linux's `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// The user and system CPU time of these processes together, in seconds.
pub fn cpu_seconds(pids: impl Iterator<Item = u32>) -> Result<f64> {
    let mut ticks = 0;
    for pid in pids {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let (_, after_name) = stat.rsplit_once(") ").context("a process has no name")?;
        // The process name may contain spaces, so count from its end: the 12th and 13th fields are utime and stime.
        ticks += after_name.split(' ').skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// The CPU time that the calling thread has used so far, in seconds.
pub fn thread_cpu_seconds() -> Result<f64> {
    let counters = fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(counters.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
}

/// The bytes that these processes have got from `read` and similar system calls, whether or not they were cached.
pub fn bytes_read(pids: impl Iterator<Item = u32>) -> Result<u64> {
    pids.map(|pid| io_counter(pid, "rchar: ")).sum()
}

/// The bytes that these processes have made the kernel fetch from a disk.
pub fn bytes_read_from_disk(pids: impl Iterator<Item = u32>) -> Result<u64> {
    pids.map(|pid| io_counter(pid, "read_bytes: ")).sum()
}

fn io_counter(pid: u32, label: &str) -> Result<u64> {
    let counters = fs::read_to_string(format!("/proc/{pid}/io")).context("cannot read a node's I/O counters")?;
    let value = counters.lines().find_map(|line| line.strip_prefix(label)).context("an I/O counter is missing")?;
    Ok(value.parse()?)
}

/// The largest resident set size among these processes. `field` is `VmRSS` for the current size, or `VmHWM` for the
/// peak.
pub fn resident_megabytes(pids: impl Iterator<Item = u32>, field: &str) -> Result<f64> {
    let mut largest = 0;
    for pid in pids {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let line = status.lines().find(|line| line.starts_with(field)).context("a node has ended")?;
        largest = largest.max(line.split_whitespace().nth(1).unwrap_or_default().parse::<u64>()?);
    }
    Ok(largest as f64 * 1024.0 / 1e6)
}
