//! The metrics of this process, under the names that Prometheus's client libraries use.

use floodmark_host::Host;
use floodmark_metrics::Exposition;

pub(super) fn expose_process(out: &mut Exposition, host: &Host) {
    let Some(usage) = host.machine().process_usage() else { return };
    out.counter("process_cpu_seconds_total", "The CPU time of the node, in user and kernel mode.")
        .add(&[], usage.cpu_seconds);
    out.gauge("process_start_time_seconds", "When the node started, as a Unix time.")
        .add(&[], usage.start_time_seconds);
    for (name, help, value) in [
        ("process_resident_memory_bytes", "The memory that the node occupies.", usage.resident_bytes),
        ("process_virtual_memory_bytes", "The size of the node's address space.", usage.virtual_bytes),
        ("process_threads", "The node's threads.", usage.threads),
        ("process_open_fds", "The node's open files and sockets.", usage.open_descriptors),
        ("process_max_fds", "The limit on those.", host.disk.max_descriptors() as u64),
    ] {
        out.gauge(name, help).add(&[], value);
    }
}
