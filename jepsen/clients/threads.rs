//! The threads that the clients run on. A client library can block for ever, and the run then goes on without it.

use std::backtrace::Backtrace;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Once;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::history::{HistoryEvent, HistoryRecorder};
use crate::run::wait_until;

const STACK_SIGNAL: i32 = libc::SIGUSR2;
const STACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Where the signal handler leaves the stack of the thread that it has interrupted.
static CAPTURED_STACK: Mutex<Option<Backtrace>> = Mutex::new(None);

/// A client that had not ended long after the load was over.
#[derive(Serialize, Deserialize)]
pub struct StuckClient {
    pub client: String,
    pub stack: String,
}

impl HistoryEvent for StuckClient {
    const KIND: &str = "stuck";
}

/// Each thread is named after its client.
#[derive(Default)]
pub struct ClientThreads(Mutex<Vec<JoinHandle<()>>>);

impl ClientThreads {
    pub fn add(&self, thread: JoinHandle<()>) {
        self.0.lock().push(thread);
    }

    /// Waits up to `limit` for the clients to end. Each that has not is recorded with its stack, and can add nothing
    /// more to the history. The operations that it has begun are recorded with an unknown outcome.
    pub fn join_or_abandon(&self, limit: Duration, history: &HistoryRecorder) -> Result<()> {
        wait_until(limit, || self.0.lock().iter().all(JoinHandle::is_finished));
        for thread in std::mem::take(&mut *self.0.lock()) {
            let client = thread.thread().name().unwrap_or_default().to_owned();
            if thread.is_finished() {
                ensure!(thread.join().is_ok(), "the client {client} has panicked");
            } else {
                history.ignore_thread(thread.thread().id());
                history.record(&StuckClient { client, stack: capture_stack(&thread) });
            }
        }
        history.record_unfinished_operations();
        Ok(())
    }
}

#[allow(unsafe_code, reason = "only a signal handler can walk the stack of another thread")]
fn capture_stack(thread: &JoinHandle<()>) -> String {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        let capture = || *CAPTURED_STACK.lock() = Some(Backtrace::force_capture());
        // SAFETY: the handler allocates and locks, which can deadlock a thread that it interrupts in the allocator. It
        // runs only on a thread that has been given up, and that is asleep in a library. If registering fails, the signal
        // ends the process, as the stuck client would have ended the run.
        let _ = unsafe { signal_hook::low_level::register(STACK_SIGNAL, capture) };
    });
    // SAFETY: the thread has not been joined or detached, so its id is valid.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), STACK_SIGNAL) };
    let mut stack = None;
    wait_until(STACK_TIMEOUT, || {
        stack = CAPTURED_STACK.try_lock().and_then(|mut captured| captured.take());
        stack.is_some()
    });
    stack.map_or("The thread did not report its stack.".to_owned(), |stack| stack.to_string())
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;
    use crate::clients::TransactionEnd;
    use crate::history::OperationOutcome;

    #[inline(never)]
    fn block_in_a_library(until: &mpsc::Receiver<()>) {
        until.recv().unwrap();
    }

    #[test]
    fn a_stuck_client_is_named_with_its_stack_and_its_operation_stays_unknown() {
        let folder = tempfile::tempdir().unwrap();
        let history = Arc::new(HistoryRecorder::create(&folder.path().join("history")).unwrap());
        let (release, released) = mpsc::channel();
        let (report, reports) = mpsc::channel();
        let client_history = history.clone();
        let client = move || {
            client_history.begin(7, &TransactionEnd { id: 7, outcome: OperationOutcome::Unknown });
            report.send(()).unwrap();
            block_in_a_library(&released);
            client_history.end(7, &TransactionEnd { id: 7, outcome: OperationOutcome::Ok });
            report.send(()).unwrap();
        };
        let threads = ClientThreads::default();
        threads.add(std::thread::Builder::new().name("sleeper".to_owned()).spawn(client).unwrap());
        reports.recv().unwrap();
        // The client is past its report once it sleeps.
        let is_asleep = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains("(sleeper) S"))
        };
        assert!(wait_until(Duration::from_secs(60), || {
            std::fs::read_dir("/proc/self/task").unwrap().flatten().any(is_asleep)
        }));

        threads.join_or_abandon(Duration::ZERO, &history).unwrap();
        release.send(()).unwrap();
        reports.recv().unwrap();
        let recorded = history.read_so_far().unwrap();
        let stuck = recorded.entries::<StuckClient>().unwrap();
        assert_eq!(stuck[0].client, "sleeper");
        assert!(stuck[0].stack.contains("block_in_a_library"), "{}", stuck[0].stack);
        let ends = recorded.entries::<TransactionEnd>().unwrap();
        assert_eq!(Vec::from_iter(ends.iter().map(|end| end.outcome)), [OperationOutcome::Unknown]);
    }
}
