//! openraft's log storage: read from memory, and made durable by one task that writes the journal.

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

/// One message to a follower carries about this much, so that it arrives well within an election timeout.
const MAX_REPLICATED_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct RaftLogStore {
    state: Arc<Mutex<RaftLogState>>,
    /// No longer than openraft lets its own unflushed work grow.
    writes: mpsc::UnboundedSender<JournalWrite>,
}

struct RaftLogState {
    /// With every write that has been submitted, synced or not.
    content: JournalContent,
    /// The serial and the first entry's index of each append that is not synced yet, oldest first.
    unflushed_appends: Vec<(u64, u64)>,
    is_saving_vote: bool,
    /// Whether a leader has said which quorum an empty log is to be of.
    has_joined: bool,
    is_closed: bool,
}

type WriteCallback = Box<dyn FnOnce(io::Result<()>) + Send>;

struct JournalWrite {
    serial: u64,
    operations: Vec<JournalOperation>,
    /// The whole content once `steps` are done, if that is worth writing in place of what the file holds.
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

    /// `None` until this voter has been brought into a quorum.
    pub fn quorum_id(&self) -> Option<QuorumId> {
        let state = self.state.lock();
        (state.has_joined || state.content.last_id().is_some()).then_some(state.content.quorum_id)
    }

    /// Says which quorum an empty log is about to be founded for.
    pub fn prepare_to_initialize(&self, id: QuorumId) {
        if self.quorum_id().is_none() {
            self.submit_unawaited(JournalOperation::Quorum(id));
        }
    }

    /// Ties an empty log to the quorum of the first leader that calls.
    pub fn join(&self, id: QuorumId) {
        self.state.lock().has_joined = true;
        self.submit_unawaited(JournalOperation::Quorum(id));
    }

    /// Makes one write, so that the journal is ahead of every copy that was taken before this voter started.
    pub fn write_start_marker(&self, voter: VoterId) {
        self.submit_unawaited(JournalOperation::Owner(voter));
    }

    /// Whether this voter's disk is busy with a vote in an election, which may be its own candidacy.
    pub fn is_saving_vote(&self) -> bool {
        self.state.lock().is_saving_vote
    }

    /// Whether the log has the entry `previous` on disk, and this voter has voted for nobody later than `leader`.
    pub fn can_acknowledge_heartbeat(&self, leader: Vote, previous: Option<LogId>) -> bool {
        let state = self.state.lock();
        let is_synced = |id: LogId| {
            let is_held = state.content.last_purged == Some(id)
                || state.content.entries.get(&id.index).is_some_and(|entry| entry.id == id);
            is_held && state.unflushed_appends.iter().all(|&(_, first)| first > id.index)
        };
        let is_current =
            state.content.vote.is_none_or(|ours| (ours.term, ours.candidate) <= (leader.term, leader.candidate));
        is_current && previous.is_none_or(is_synced)
    }

    /// Whether the log has another entry at the index of `id`.
    pub fn has_conflicting_entry(&self, id: LogId) -> bool {
        self.state.lock().content.entries.get(&id.index).is_some_and(|entry| entry.id != id)
    }

    /// Returns once no write is under way. Any later write fails.
    pub async fn close(&self) {
        let (sender, idle) = oneshot::channel::<()>();
        self.state.lock().is_closed = true;
        let last =
            JournalWrite { serial: 0, operations: Vec::new(), rewrite: None, on_done: Box::new(|_| drop(sender)) };
        // However the writer gets rid of the last write, it has finished with the earlier ones by then.
        drop(self.writes.send(last));
        let _ = idle.await;
    }

    fn submit(&self, steps: Vec<JournalOperation>, done: WriteCallback) {
        let mut state = self.state.lock();
        if state.is_closed {
            return done(Err(closed_error()));
        }
        let serial = state.content.serial.saturating_add(1);
        state.content.serial = serial;
        if let Some(JournalOperation::Append(first)) = steps.first() {
            state.unflushed_appends.push((serial, first.id.index));
        }
        steps.iter().for_each(|step| state.content.apply(step.clone()));
        let rewrite = matches!(steps[..], [JournalOperation::Purge(_)]).then(|| state.content.to_operations());
        if let Err(unsent) = self.writes.send(JournalWrite { serial, operations: steps, rewrite, on_done: done }) {
            (unsent.0.on_done)(Err(closed_error()));
        }
    }

    /// For a step that nothing depends on but later writes. They queue behind it, and report its failure.
    fn submit_unawaited(&self, step: JournalOperation) {
        self.submit(vec![step], Box::new(drop));
    }

    async fn write(&self, step: JournalOperation) -> io::Result<()> {
        let (sender, written) = oneshot::channel();
        self.submit(vec![step], Box::new(|result| drop(sender.send(result))));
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

/// Writes that share one sync.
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
    /// Blocks.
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

/// All that queued behind one sync shares the next. The first failure is final.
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
        let began = Instant::now();
        let result;
        (result, (writer, _)) =
            retry_while_disk_full(&host, (writer, group), |(writer, group)| writer.write(group)).await;
        slow_disk_log.log_if_slow("a write to the quorum's journal", began.elapsed());
        if result.is_ok() {
            state.lock().unflushed_appends.retain(|&(unsynced, _)| unsynced > serial);
        }
        for write in writes.drain(..) {
            (write.on_done)(result.as_ref().copied().map_err(|error| io::Error::other(error.to_string())));
        }
        if let Err(error) = result {
            return refuse_writes(queue, error).await;
        }
    }
}

/// openraft stops with whichever failure reaches it first, so each of them has to name the cause.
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
            let has_room = bytes < MAX_REPLICATED_BYTES;
            bytes += entry.size_bytes();
            has_room && index < end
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
        // openraft does nothing else until this returns, not even send heartbeats. That a candidate has won is no new
        // promise, so there is no need to wait for it.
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
        let steps = entries.into_iter().map(|entry| JournalOperation::Append(entry.into())).collect();
        self.submit(steps, Box::new(|result| flushed.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(JournalOperation::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        // A leader that waited for this would send no heartbeats meanwhile. A crash only leaves more entries.
        self.submit_unawaited(JournalOperation::Purge(last.into()));
        Ok(())
    }
}
