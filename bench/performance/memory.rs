//! Keeps a virtual machine's memory management out of the measurements.
//!
//! A virtual machine may hand free memory back to its host. The next write to the page cache then takes a fault in the
//! host for each page, which can cost more than everything else together. A round that happens to follow a deletion
//! reuses pages and is spared that cost, which would make rounds incomparable.

use std::hint::black_box;

/// A little more than the three replicas of one round's data.
const BYTES: usize = 3500 << 20;

/// Writes to a large allocation and frees it, so that the host backs the pages which the page cache will use next.
pub fn touch_free_memory() {
    let free_bytes = rustix::system::sysinfo().freeram as usize;
    black_box(vec![1_u8; BYTES.min(free_bytes / 2)]);
}
