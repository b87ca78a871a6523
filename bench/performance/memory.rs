//! A virtual machine may hand free memory back to its host. The next write to the page cache then pays the host for each
//! page, which can cost more than all else, and is spared to whoever comes just after a deletion.

use std::hint::black_box;

/// A little more than the three copies of one round.
const BYTES: usize = 3500 << 20;

/// Leaves the pages that are next to be used with the machine.
pub fn touch_free_memory() {
    let free_bytes = rustix::system::sysinfo().freeram as usize;
    black_box(vec![1_u8; BYTES.min(free_bytes / 2)]);
}
