//! openraft's log storage. Reads are served from memory, and one task makes the writes durable in the journal.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use floodmark_host::{Host, SlowDiskLog};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::format::{LogId, Vote};
use crate::full_disk::retry_while_disk_full;
use crate::journal::{Journal, JournalContent, JournalOperation};
use crate::serials::JournalSerials;
use crate::{QuorumId, Types, VoterId};

/// The approximate limit on one message to a follower, so that it arrives well within an election timeout.
const MAX_REPLICATED_BYTES: usize = 1 << 20;

/// A handle to the voter's log and vote. All clones share the same state.
#[derive(Clone)]
pub struct RaftLogStore {
    state: Arc<Mutex<RaftLogState>>,
    /// The queue to the writer task. It needs no bound, because openraft limits its own unflushed work.
    writes: mpsc::UnboundedSender<JournalWrite>,
}

struct RaftLogState {
    /// The journal's content including every submitted write, whether flushed or not.
    content: JournalContent,
    /// The serial and the first entry's index of each append that is not flushed yet, oldest first.
    unflushed_appends: Vec<(u64, u64)>,
    is_saving_vote: bool,
    /// Whether a leader has told this voter which quorum it belongs to, while its log was still empty.
    has_joined: bool,
    is_closed: bool,
}

type WriteCallback = Box<dyn FnOnce(io::Result<()>) + Send>;

/// One write that is queued for the writer task.
struct JournalWrite {
    serial: u64,
    operations: Vec<JournalOperation>,
    /// The journal's whole content after `operations`, if the file should be rewritten to hold only that. A purge sets
    /// this, to shrink the file.
    rewrite: Option<Vec<JournalOperation>>,
    on_done: WriteCallback,
}

impl RaftLogStore {
    pub fn start(host: &Host, journal: Journal, content: JournalContent, serials: Arc<JournalSerials>) -> Self {
        let (writes, queue) = mpsc::unbounded_channel();
        let state = RaftLogState {
            content,
            unflushed_appends: Vec::new(),
            is_saving_vote: false,
            has_joined: false,
            is_closed: false,
        };
        let state = Arc::new(Mutex::new(state));
        host.spawn(write_journal(host.clone(), JournalWriter { journal, serials }, state.clone(), queue)).detach();
        Self { state, writes }
    }

    /// The id of this voter's quorum, or `None` until it has joined one.
    pub fn quorum_id(&self) -> Option<QuorumId> {
        let state = self.state.lock();
        (state.has_joined || state.content.last_id().is_some()).then_some(state.content.quorum_id)
    }

    /// Records the id of the quorum that is about to be initialized. Does nothing if the voter is already in a quorum.
    pub fn prepare_to_initialize(&self, id: QuorumId) {
        if self.quorum_id().is_none() {
            self.submit_unawaited(JournalOperation::Quorum(id));
        }
    }

    /// Ties an empty log to the quorum of the first leader that contacts it.
    pub fn join(&self, id: QuorumId) {
        self.state.lock().has_joined = true;
        self.submit_unawaited(JournalOperation::Quorum(id));
    }

    /// Makes one write, to raise the serial. The journal is then ahead of any copy that was taken before this voter
    /// started, so putting such a copy back is detected.
    pub fn write_start_marker(&self, voter: VoterId) {
        self.submit_unawaited(JournalOperation::Owner(voter));
    }

    /// Whether a vote in an election is being flushed. It may be this voter's vote for itself.
    pub fn is_saving_vote(&self) -> bool {
        self.state.lock().is_saving_vote
    }

    /// Whether a heartbeat from `leader` can be acknowledged without waiting for pending writes. It can if the entry
    /// `previous` is flushed, and this voter has not voted for a later candidate.
    pub fn can_acknowledge_heartbeat(&self, leader: Vote, previous: Option<LogId>) -> bool {
        let state = self.state.lock();
        let is_flushed = |id: LogId| {
            let is_held = state.content.last_purged == Some(id)
                || state.content.entries.get(&id.index).is_some_and(|entry| entry.id == id);
            is_held && state.unflushed_appends.iter().all(|&(_, first)| first > id.index)
        };
        let is_current = state
            .content
            .vote
            .is_none_or(|own_vote| (own_vote.term, own_vote.candidate) <= (leader.term, leader.candidate));
        is_current && previous.is_none_or(is_flushed)
    }

    /// Whether the log has a different entry at the index of `id`.
    pub fn has_conflicting_entry(&self, id: LogId) -> bool {
        self.state.lock().content.entries.get(&id.index).is_some_and(|entry| entry.id != id)
    }

    /// Returns once no write is under way. Any later write fails.
    pub async fn close(&self) {
        let (sender, idle) = oneshot::channel::<()>();
        self.state.lock().is_closed = true;
        let last =
            JournalWrite { serial: 0, operations: Vec::new(), rewrite: None, on_done: Box::new(|_| drop(sender)) };
        // Whether the writer completes this last write, fails it or has already gone, it has finished with the earlier
        // ones by the time that `sender` is dropped.
        drop(self.writes.send(last));
        // Nothing is ever sent on this channel. The error from dropping `sender` is the signal.
        let _ = idle.await;
    }

    /// Applies the operations in memory at once, and queues them for the journal. `on_done` is called when they are
    /// flushed, or have failed.
    fn submit(&self, operations: Vec<JournalOperation>, on_done: WriteCallback) {
        let mut state = self.state.lock();
        if state.is_closed {
            on_done(Err(closed_error()));
            return;
        }
        let serial = state.content.serial.saturating_add(1);
        state.content.serial = serial;
        if let Some(JournalOperation::Append(first)) = operations.first() {
            state.unflushed_appends.push((serial, first.id.index));
        }
        for operation in &operations {
            state.content.apply(operation.clone());
        }
        let rewrite = matches!(operations[..], [JournalOperation::Purge(_)]).then(|| state.content.to_operations());
        if let Err(unsent) = self.writes.send(JournalWrite { serial, operations, rewrite, on_done }) {
            (unsent.0.on_done)(Err(closed_error()));
        }
    }

    /// Submits an operation that only later writes depend on. They queue behind it, and report its failure.
    fn submit_unawaited(&self, operation: JournalOperation) {
        self.submit(vec![operation], Box::new(drop));
    }

    /// Submits an operation, and waits until it is flushed.
    async fn write(&self, operation: JournalOperation) -> io::Result<()> {
        let (sender, written) = oneshot::channel();
        // Sending fails only if the caller has stopped waiting.
        self.submit(vec![operation], Box::new(|result| drop(sender.send(result))));
        written.await.map_err(|_| closed_error())?
    }
}

fn closed_error() -> io::Error {
    io::Error::other("the quorum's journal is closed")
}

struct JournalWriter {
    journal: Journal,
    serials: Arc<JournalSerials>,
}

/// Queued writes that are merged into one frame, and share one fsync.
#[derive(Default)]
struct WriteGroup {
    serial: u64,
    operations: Vec<JournalOperation>,
    rewrite: Option<Vec<JournalOperation>>,
}

impl WriteGroup {
    fn take_from(writes: &mut [JournalWrite]) -> Self {
        let mut group = Self::default();
        for write in writes {
            if let Some(content) = &mut group.rewrite {
                content.extend_from_slice(&write.operations);
            }
            group.rewrite = write.rewrite.take().or(group.rewrite);
            group.operations.append(&mut write.operations);
            group.serial = group.serial.max(write.serial);
        }
        if !group.operations.is_empty() {
            group.operations.push(JournalOperation::Serial(group.serial));
        }
        if let Some(content) = &mut group.rewrite {
            content.push(JournalOperation::Serial(group.serial));
        }
        group
    }
}

impl JournalWriter {
    /// Writes and flushes the group. If the disk is too full for a rewrite, it appends instead. Blocks on the disk.
    fn write(&mut self, group: &mut WriteGroup) -> io::Result<()> {
        if group.operations.is_empty() {
            return Ok(());
        }
        let is_rewritten = match group.rewrite.take() {
            Some(content) => self.journal.rewrite(&content).map_err(io::Error::other)?,
            None => false,
        };
        if !is_rewritten {
            self.journal.append(&group.operations)?;
        }
        self.serials.record_own_serial(group.serial);
        Ok(())
    }
}

/// The writer task. All writes that queue up during one fsync share the next. After a failure, every later write fails.
async fn write_journal(
    host: Host,
    mut writer: JournalWriter,
    state: Arc<Mutex<RaftLogState>>,
    mut queue: mpsc::UnboundedReceiver<JournalWrite>,
) {
    let slow_disk_log = SlowDiskLog::default();
    let mut writes = Vec::new();
    while queue.recv_many(&mut writes, usize::MAX).await > 0 {
        let group = WriteGroup::take_from(&mut writes);
        let serial = group.serial;
        let started_at = Instant::now();
        let result;
        (result, (writer, _)) =
            retry_while_disk_full(&host, (writer, group), |(writer, group)| writer.write(group)).await;
        slow_disk_log.log_if_slow("a write to the quorum's journal", started_at.elapsed());
        if result.is_ok() {
            state.lock().unflushed_appends.retain(|&(append_serial, _)| append_serial > serial);
        }
        for write in writes.drain(..) {
            (write.on_done)(result.as_ref().copied().map_err(|error| io::Error::other(error.to_string())));
        }
        if let Err(error) = result {
            refuse_writes(queue, error).await;
            return;
        }
    }
}

/// Fails every later write with the original `cause`. openraft stops with whichever failure reaches it first, so each
/// must name the cause.
async fn refuse_writes(mut queue: mpsc::UnboundedReceiver<JournalWrite>, cause: io::Error) {
    while let Some(write) = queue.recv().await {
        (write.on_done)(Err(io::Error::other(cause.to_string())));
    }
}

impl RaftLogReader<Types> for RaftLogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let content = &self.state.lock().content;
        let from_start = content.entries.range((range.start_bound().cloned(), std::ops::Bound::Unbounded));
        Ok(from_start.take_while(|(index, _)| range.contains(index)).map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let content = &self.state.lock().content;
        let mut bytes = 0;
        let entries = content.entries.range(start..).take_while(|&(&index, entry)| {
            let is_under_limit = bytes < MAX_REPLICATED_BYTES;
            bytes += entry.size_bytes();
            is_under_limit && index < end
        });
        Ok(entries.map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.state.lock().content.vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for RaftLogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let content = &self.state.lock().content;
        Ok(LogState {
            last_purged_log_id: content.last_purged.map(Into::into),
            last_log_id: content.last_id().map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = Vote::from(*vote);
        let saved = self.state.lock().content.vote;
        // openraft does nothing else until this returns, not even send heartbeats. If the vote only records that the
        // same candidate has won, it makes no new promise, so there is no need to wait for the flush.
        if saved.is_some_and(|saved| saved.term == vote.term && saved.candidate == vote.candidate) {
            self.submit_unawaited(JournalOperation::Vote(vote));
            return Ok(());
        }
        self.state.lock().is_saving_vote = true;
        let result = self.write(JournalOperation::Vote(vote)).await;
        self.state.lock().is_saving_vote = false;
        result
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>, IntoIter: Send> + Send,
    {
        let operations = entries.into_iter().map(|entry| JournalOperation::Append(entry.into())).collect();
        self.submit(operations, Box::new(|result| flushed.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(JournalOperation::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        // A leader that waited for this flush would send no heartbeats meanwhile. If a crash loses the purge, the log
        // merely has more entries.
        self.submit_unawaited(JournalOperation::Purge(last.into()));
        Ok(())
    }
}
