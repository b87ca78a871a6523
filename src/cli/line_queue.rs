//! Output that never blocks the thread that prints.
//!
//! Writing to a pipe whose reader has stopped blocks indefinitely. A node's threads would then stop one by one, each at
//! its next log line. So lines go into a bounded queue, and a dedicated thread writes them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Lines that would take the queue past this size are dropped and counted.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// At exit, flushing gives up if the output accepts no line for this long.
const FLUSH_STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// At exit, flushing gives up after this long in total, even if the output is still slowly accepting lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const WOULD_BLOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

/// A bounded queue of lines with its own writer thread. Clones share one queue.
#[derive(Clone)]
pub struct LineQueue(Arc<SharedLineQueue>);

/// The part of a [`LineQueue`] that its handles share with the writer thread.
#[derive(Default)]
struct SharedLineQueue {
    state: Mutex<LineQueueState>,
    entry_queued: Condvar,
    entry_written: Condvar,
}

#[derive(Default)]
struct LineQueueState {
    entries: VecDeque<LineQueueEntry>,
    queued_bytes: usize,
    /// Whether the writer thread has taken an entry that it has not finished writing.
    is_writing: bool,
}

enum LineQueueEntry {
    Line(Vec<u8>),
    /// This many lines were dropped at this point.
    Dropped(u64),
}

impl LineQueue {
    /// Starts the writer thread. `describe_dropped` builds the line that replaces a given number of dropped lines.
    pub fn start(
        output: impl Write + Send + 'static,
        describe_dropped: impl Fn(u64) -> String + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Self(Arc::default());
        let shared = queue.0.clone();
        std::thread::Builder::new()
            .name("output".to_owned())
            .spawn(move || shared.run_writer(output, describe_dropped))?;
        Ok(queue)
    }

    /// Queues `text` with a line end, or drops it if the queue is full.
    pub fn push(&self, text: impl std::fmt::Display) {
        self.push_bytes(format!("{text}\n").into_bytes(), MAX_QUEUED_BYTES);
    }

    /// Queues the process's final message, even if the queue is full.
    pub fn push_last(&self, text: impl std::fmt::Display) {
        self.push_bytes(format!("{text}\n").into_bytes(), usize::MAX);
    }

    fn push_bytes(&self, line: Vec<u8>, limit: usize) {
        let mut state = self.0.state.lock();
        if state.queued_bytes + line.len() <= limit {
            state.queued_bytes += line.len();
            state.entries.push_back(LineQueueEntry::Line(line));
        } else if let Some(LineQueueEntry::Dropped(count)) = state.entries.back_mut() {
            *count += 1;
        } else {
            state.entries.push_back(LineQueueEntry::Dropped(1));
        }
        self.0.entry_queued.notify_one();
    }

    /// Waits until every queued line has been written, or until one of the flush timeouts expires.
    pub fn flush(&self) {
        let deadline = std::time::Instant::now() + FLUSH_TIMEOUT;
        let mut state = self.0.state.lock();
        while state.is_writing || !state.entries.is_empty() {
            let stalled_at = deadline.min(std::time::Instant::now() + FLUSH_STALL_TIMEOUT);
            if self.0.entry_written.wait_until(&mut state, stalled_at).timed_out() {
                return;
            }
        }
    }
}

/// Lets `tracing` write to the queue. It writes each line in a single call.
impl Write for LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push_bytes(line.to_vec(), MAX_QUEUED_BYTES);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SharedLineQueue {
    fn run_writer(&self, mut output: impl Write, describe_dropped: impl Fn(u64) -> String) -> ! {
        // The number of lines that were dropped, or that failed to be written (to a full disk, for example), and that
        // the output does not mention yet.
        let mut unreported_lost = 0;
        loop {
            let entry = self.next_entry();
            if let LineQueueEntry::Dropped(count) = entry {
                unreported_lost += count;
            }
            if unreported_lost > 0
                && write_line(&mut output, format!("{}\n", describe_dropped(unreported_lost)).as_bytes()).is_ok()
            {
                unreported_lost = 0;
            }
            if let LineQueueEntry::Line(line) = entry
                && write_line(&mut output, &line).is_err()
            {
                unreported_lost += 1;
            }
        }
    }

    /// Marks the previous entry as written, and then waits for the next one.
    fn next_entry(&self) -> LineQueueEntry {
        let mut state = self.state.lock();
        state.is_writing = false;
        self.entry_written.notify_all();
        loop {
            if let Some(entry) = state.entries.pop_front() {
                if let LineQueueEntry::Line(line) = &entry {
                    state.queued_bytes -= line.len();
                }
                state.is_writing = true;
                return entry;
            }
            self.entry_queued.wait(&mut state);
        }
    }
}

/// Writes a whole line. Unlike `write_all`, this also waits if the parent process has made the output non-blocking.
fn write_line(output: &mut impl Write, mut line: &[u8]) -> io::Result<()> {
    while !line.is_empty() {
        match output.write(line) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => line = &line[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(WOULD_BLOCK_RETRY_DELAY),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The plain-text line that replaces dropped lines.
pub fn describe_dropped(count: u64) -> String {
    format!("{count} line(s) were dropped here, because the output did not take them")
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_full_pipe_costs_bounded_memory_and_every_line_is_either_written_in_order_or_counted() {
        const LINES: u64 = 20_000;
        let (reader, writer) = io::pipe().unwrap();
        let queue = LineQueue::start(writer, |count| format!("dropped {count}")).unwrap();
        for number in 0..LINES {
            queue.push(format_args!("{number:01000}"));
        }
        assert!(queue.0.state.lock().queued_bytes <= MAX_QUEUED_BYTES);
        queue.push_last("last");

        let mut next = 0;
        let mut dropped = 0;
        for line in BufReader::new(reader).lines().map(Result::unwrap).take_while(|line| line != "last") {
            if let Some(count) = line.strip_prefix("dropped ") {
                dropped += count.parse::<u64>().unwrap();
                next += count.parse::<u64>().unwrap();
            } else {
                assert_eq!(line.parse(), Ok(next));
                next += 1;
            }
        }
        assert_eq!(next, LINES);
        assert!(dropped > LINES / 2);
    }
}
