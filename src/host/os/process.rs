//! What this process uses of its machine, as Linux reports it in `/proc`.

use std::fs;

use crate::ProcessUsage;

/// Returns `None` on a system without Linux's `/proc`.
pub(super) fn process_usage() -> Option<ProcessUsage> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The second field is the program's name in parentheses, and may contain anything.
    let (_, after_name) = stat.rsplit_once(')')?;
    let fields = Vec::from_iter(after_name.split_whitespace());
    // The numbers are those of proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let seconds = |ticks: u64| ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    let system = fs::read_to_string("/proc/stat").ok()?;
    let boot_time: f64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(ProcessUsage {
        cpu_seconds: seconds(field(14)? + field(15)?),
        threads: field(20)?,
        start_time_seconds: boot_time + seconds(field(22)?),
        virtual_bytes: field(23)?,
        resident_bytes: field(24)? * rustix::param::page_size() as u64,
        open_descriptors: fs::read_dir("/proc/self/fd").ok()?.count() as u64,
    })
}
