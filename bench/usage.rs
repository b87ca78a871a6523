//! What processes have used, as Linux accounts for it.

use std::fs;

use anyhow::{Context, Result};

/// User and system time of all their threads together.
pub fn cpu_seconds(pids: impl Iterator<Item = u32>) -> Result<f64> {
    let mut ticks = 0;
    for pid in pids {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let (_, after_name) = stat.rsplit_once(") ").context("a process has no name")?;
        ticks += after_name.split(' ').skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// What the calling thread has used so far.
pub fn thread_cpu_seconds() -> Result<f64> {
    let counters = fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(counters.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
}

/// The largest resident size among them. `field` is `VmRSS` for now, or `VmHWM` for the peak.
pub fn resident_megabytes(pids: impl Iterator<Item = u32>, field: &str) -> Result<f64> {
    let mut largest = 0;
    for pid in pids {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let line = status.lines().find(|line| line.starts_with(field)).context("a node has ended")?;
        largest = largest.max(line.split_whitespace().nth(1).unwrap_or_default().parse::<u64>()?);
    }
    Ok(largest as f64 * 1024.0 / 1e6)
}
