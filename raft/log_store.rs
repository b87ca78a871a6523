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
use crate::journal::{Content, Journal, Step};
use crate::room::with_room;
use crate::serials::Serials;
use crate::{QuorumId, Types, VoterId};

/// One message to a follower carries about this much, so that it arrives well within an election timeout.
const MAX_REPLICATED_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct LogStore {
    state: Arc<Mutex<State>>,
    /// No longer than openraft lets its own unflushed work grow.
    writes: mpsc::UnboundedSender<Write>,
}

struct State {
    /// With every write that has been submitted, synced or not.
    content: Content,
    /// The serial and the first entry's index of each append that is not synced yet, oldest first.
    unsynced_appends: Vec<(u64, u64)>,
    is_saving_vote: bool,
    /// Whether a leader has said which quorum an empty log is to be of.
    has_joined: bool,
    is_closed: bool,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

struct Write {
    serial: u64,
    steps: Vec<Step>,
    /// The whole content once `steps` are done, if that is worth writing in place of what the file holds.
    rewrite: Option<Vec<Step>>,
    done: Done,
}

impl LogStore {
    pub fn start(host: &Host, journal: Journal, content: Content, serials: Arc<Serials>) -> Self {
        let (writes, queue) = mpsc::unbounded_channel();
        let state =
            State { content, unsynced_appends: Vec::new(), is_saving_vote: false, has_joined: false, is_closed: false };
        let state = Arc::new(Mutex::new(state));
        host.spawn(write_journal(host.clone(), Writer { journal, serials }, state.clone(), queue)).detach();
        Self { state, writes }
    }

    /// `None` until this voter has been brought into a quorum.
    pub fn quorum(&self) -> Option<QuorumId> {
        let state = self.state.lock();
        (state.has_joined || state.content.last_id().is_some()).then_some(state.content.quorum)
    }

    /// Says which quorum an empty log is about to be founded for.
    pub fn prepare_to_found(&self, id: QuorumId) {
        if self.quorum().is_none() {
            self.submit_unawaited(Step::Quorum(id));
        }
    }

    /// Ties an empty log to the quorum of the first leader that calls.
    pub fn join(&self, id: QuorumId) {
        self.state.lock().has_joined = true;
        self.submit_unawaited(Step::Quorum(id));
    }

    /// Makes one write, so that the journal is ahead of every copy that was taken before this voter started.
    pub fn mark_start(&self, voter: VoterId) {
        self.submit_unawaited(Step::Owner(voter));
    }

    /// Whether this voter's disk is busy with a vote in an election, which may be its own candidacy.
    pub fn is_saving_vote(&self) -> bool {
        self.state.lock().is_saving_vote
    }

    /// Whether the log has the entry `previous` on disk, and this voter has voted for nobody later than `leader`.
    pub fn can_confirm(&self, leader: Vote, previous: Option<LogId>) -> bool {
        let state = self.state.lock();
        let is_synced = |id: LogId| {
            let is_held = state.content.last_purged == Some(id)
                || state.content.entries.get(&id.index).is_some_and(|entry| entry.id == id);
            is_held && state.unsynced_appends.iter().all(|&(_, first)| first > id.index)
        };
        let is_current =
            state.content.vote.is_none_or(|ours| (ours.term, ours.candidate) <= (leader.term, leader.candidate));
        is_current && previous.is_none_or(is_synced)
    }

    /// Whether the log has another entry at the index of `id`.
    pub fn contradicts(&self, id: LogId) -> bool {
        self.state.lock().content.entries.get(&id.index).is_some_and(|entry| entry.id != id)
    }

    /// Returns once no write is under way. Any later write fails.
    pub async fn close(&self) {
        let (sender, idle) = oneshot::channel::<()>();
        self.state.lock().is_closed = true;
        let last = Write { serial: 0, steps: Vec::new(), rewrite: None, done: Box::new(|_| drop(sender)) };
        // However the writer gets rid of the last write, it has finished with the earlier ones by then.
        drop(self.writes.send(last));
        let _ = idle.await;
    }

    fn submit(&self, steps: Vec<Step>, done: Done) {
        let mut state = self.state.lock();
        if state.is_closed {
            return done(Err(closed()));
        }
        let serial = state.content.serial.saturating_add(1);
        state.content.serial = serial;
        if let Some(Step::Append(first)) = steps.first() {
            state.unsynced_appends.push((serial, first.id.index));
        }
        steps.iter().for_each(|step| state.content.apply(step.clone()));
        let rewrite = matches!(steps[..], [Step::Purge(_)]).then(|| state.content.steps());
        if let Err(unsent) = self.writes.send(Write { serial, steps, rewrite, done }) {
            (unsent.0.done)(Err(closed()));
        }
    }

    /// For a step that nothing depends on but later writes. They queue behind it, and report its failure.
    fn submit_unawaited(&self, step: Step) {
        self.submit(vec![step], Box::new(drop));
    }

    async fn write(&self, step: Step) -> io::Result<()> {
        let (sender, written) = oneshot::channel();
        self.submit(vec![step], Box::new(|result| drop(sender.send(result))));
        written.await.map_err(|_| closed())?
    }
}

fn closed() -> io::Error {
    io::Error::other("the quorum's journal is closed")
}

struct Writer {
    journal: Journal,
    serials: Arc<Serials>,
}

/// Writes that share one sync.
#[derive(Default)]
struct Group {
    serial: u64,
    steps: Vec<Step>,
    rewrite: Option<Vec<Step>>,
}

impl Group {
    fn take_from(writes: &mut [Write]) -> Self {
        let mut group = Self::default();
        for write in writes {
            if let Some(content) = &mut group.rewrite {
                content.extend_from_slice(&write.steps);
            }
            group.rewrite = write.rewrite.take().or(group.rewrite);
            group.steps.append(&mut write.steps);
            group.serial = group.serial.max(write.serial);
        }
        if !group.steps.is_empty() {
            group.steps.push(Step::Serial(group.serial));
        }
        if let Some(content) = &mut group.rewrite {
            content.push(Step::Serial(group.serial));
        }
        group
    }
}

impl Writer {
    /// Blocks.
    fn write(&mut self, group: &mut Group) -> io::Result<()> {
        if group.steps.is_empty() {
            return Ok(());
        }
        let is_rewritten = match group.rewrite.take() {
            Some(content) => self.journal.rewrite(&content).map_err(io::Error::other)?,
            None => false,
        };
        if !is_rewritten {
            self.journal.append(&group.steps)?;
        }
        self.serials.note_own(group.serial);
        Ok(())
    }
}

/// All that queued behind one sync shares the next. The first failure is final.
async fn write_journal(
    host: Host,
    mut writer: Writer,
    state: Arc<Mutex<State>>,
    mut queue: mpsc::UnboundedReceiver<Write>,
) {
    let slow_disk_log = SlowDiskLog::default();
    let mut writes = Vec::new();
    while queue.recv_many(&mut writes, usize::MAX).await > 0 {
        let group = Group::take_from(&mut writes);
        let serial = group.serial;
        let began = Instant::now();
        let result;
        (result, (writer, _)) = with_room(&host, (writer, group), |(writer, group)| writer.write(group)).await;
        slow_disk_log.note("a write to the quorum's journal", began.elapsed());
        if result.is_ok() {
            state.lock().unsynced_appends.retain(|&(unsynced, _)| unsynced > serial);
        }
        for write in writes.drain(..) {
            (write.done)(result.as_ref().copied().map_err(|error| io::Error::other(error.to_string())));
        }
        if let Err(error) = result {
            return refuse_writes(queue, error).await;
        }
    }
}

/// openraft stops with whichever failure reaches it first, so each of them has to name the cause.
async fn refuse_writes(mut queue: mpsc::UnboundedReceiver<Write>, cause: io::Error) {
    while let Some(write) = queue.recv().await {
        (write.done)(Err(io::Error::other(cause.to_string())));
    }
}

impl RaftLogReader<Types> for LogStore {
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

impl RaftLogStorage<Types> for LogStore {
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
            self.submit_unawaited(Step::Vote(vote));
            return Ok(());
        }
        self.state.lock().is_saving_vote = true;
        let result = self.write(Step::Vote(vote)).await;
        self.state.lock().is_saving_vote = false;
        result
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>, IntoIter: Send> + Send,
    {
        let steps = entries.into_iter().map(|entry| Step::Append(entry.into())).collect();
        self.submit(steps, Box::new(|result| flushed.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(Step::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        // A leader that waited for this would send no heartbeats meanwhile. A crash only leaves more entries.
        self.submit_unawaited(Step::Purge(last.into()));
        Ok(())
    }
}
