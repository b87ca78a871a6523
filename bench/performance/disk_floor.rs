//! Measures what flushed writes cost on the disk that holds the nodes' data, with no broker involved.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::scope;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use tempfile::TempDir;

use super::memory::touch_free_memory;
use super::report::PerformanceReport;
use crate::cluster::NODES;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::samples::Samples;
use crate::usage::thread_cpu_seconds;

const PAGE_BYTES: usize = 4096;
const OVERWRITES: usize = 2000;
const BATCH_BYTES: usize = 1 << 20;
/// About a gigabyte for each writer, which is also the limit of a workload's round.
const MAX_BATCHES: usize = 1000;
/// The file system type that `statfs` reports for tmpfs.
const TMPFS: rustix::fs::FsWord = 0x0102_1994;

/// Runs one round, and adds its results to `figures`.
pub fn measure(time: Duration, figures: &mut Figures) -> Result<()> {
    let directory = TempDir::with_prefix("floodmark-bench-")?;
    let file_system = rustix::fs::statfs(directory.path())?.f_type;
    ensure!(file_system != TMPFS, "{} is in memory: set TMPDIR to a directory on a disk", directory.path().display());
    measure_overwrites(directory.path(), figures)?;
    measure_appends(directory.path(), time, figures)?;
    // Commit the deletion now, so that the next measurement does not pay for it.
    let handle = File::open(directory.path())?;
    directory.close()?;
    Ok(rustix::fs::syncfs(handle)?)
}

pub fn add_table(report: &mut PerformanceReport, figures: Figures) -> Result<()> {
    report.add_column("The disk's floor", "System calls alone", figures)
}

/// Overwrites and flushes one page after another. The file's blocks exist already, so no flush has to commit metadata.
fn measure_overwrites(directory: &Path, figures: &mut Figures) -> Result<()> {
    let mut file = File::create(directory.join("prepared"))?;
    // One large write could be cached in large folios, and each flush would then cover more than a page.
    for _ in 0..OVERWRITES {
        file.write_all(&[1; PAGE_BYTES])?;
    }
    file.sync_all()?;

    let time_overwrite = |page: usize| -> Result<f64> {
        let began = Instant::now();
        file.write_all_at(&[2; PAGE_BYTES], (page * PAGE_BYTES) as u64)?;
        file.sync_data()?;
        Ok(began.elapsed().as_secs_f64())
    };
    let cpu_before = thread_cpu_seconds()?;
    let mut seconds = Samples::new(time_overwrite(0)?);
    for page in 1..OVERWRITES {
        seconds.add(time_overwrite(page)?);
    }
    let cpu_for_each = (thread_cpu_seconds()? - cpu_before) / OVERWRITES as f64;
    figures.add("overwrite 4 KiB and fdatasync: median, µs", Lower, 1e6 * seconds.median());
    figures.add("overwrite 4 KiB and fdatasync: CPU of the caller, µs", Lower, 1e6 * cpu_for_each);
    Ok(())
}

/// Runs a writer for each replica. Every replica stores every record, so the rate of one writer is the figure to
/// compare with a producer's.
fn measure_appends(directory: &Path, time: Duration, figures: &mut Figures) -> Result<()> {
    touch_free_memory();
    let began = Instant::now();
    let bytes = scope(|threads| {
        let writers = NODES.map(|node| threads.spawn(move || append(&directory.join(node.to_string()), time)));
        let written = writers.into_iter().map(|writer| writer.join().map_err(|_| anyhow!("a thread has panicked"))?);
        written.sum::<Result<usize>>()
    })?;
    let total_rate = bytes as f64 / 1e6 / began.elapsed().as_secs_f64();
    figures.add("3 writers append 1 MiB and fdatasync: MB/s of each", Higher, total_rate / NODES.len() as f64);
    Ok(())
}

/// Appends and flushes batches to a new file, and returns how many bytes it wrote.
fn append(path: &Path, time: Duration) -> Result<usize> {
    let mut file = File::create(path)?;
    let batch = vec![1; BATCH_BYTES];
    let began = Instant::now();
    let mut batches = 0;
    while batches < MAX_BATCHES && began.elapsed() < time {
        file.write_all(&batch)?;
        file.sync_data()?;
        batches += 1;
    }
    Ok(batches * BATCH_BYTES)
}
