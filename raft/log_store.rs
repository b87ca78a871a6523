//! openraft's log storage: read from memory, and made durable by one task that writes the journal.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use floodmark_host::Host;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::Types;
use crate::journal::{Content, Journal, Step};
use crate::room::with_room;

/// One message to a follower carries about this much, so that it arrives well within an election timeout.
const MAX_REPLICATED_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct LogStore {
    content: Arc<Mutex<Content>>,
    /// No longer than openraft lets its own unflushed work grow.
    writes: mpsc::UnboundedSender<Write>,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

struct Write {
    steps: Vec<Step>,
    /// The whole content once `steps` are done, if that is worth writing in place of what the file holds.
    rewrite: Option<Vec<Step>>,
    done: Done,
}

impl LogStore {
    pub fn start(host: &Host, journal: Journal, content: Content) -> Self {
        let (writes, queue) = mpsc::unbounded_channel();
        host.spawn(write_journal(host.clone(), journal, queue)).detach();
        Self { content: Arc::new(Mutex::new(content)), writes }
    }

    fn submit(&self, steps: Vec<Step>, done: Done) {
        let mut content = self.content.lock();
        steps.iter().for_each(|step| content.apply(step.clone()));
        let rewrite = matches!(steps[..], [Step::Purge(_)]).then(|| content.steps());
        if let Err(unsent) = self.writes.send(Write { steps, rewrite, done }) {
            (unsent.0.done)(Err(closed()));
        }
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

/// All that queued behind one sync shares the next. The first failure is final.
async fn write_journal(host: Host, mut journal: Journal, mut queue: mpsc::UnboundedReceiver<Write>) {
    let mut writes = Vec::new();
    while queue.recv_many(&mut writes, usize::MAX).await > 0 {
        let (mut steps, mut rewrite) = (Vec::new(), None::<Vec<Step>>);
        for write in &mut writes {
            rewrite.iter_mut().for_each(|content| content.extend_from_slice(&write.steps));
            rewrite = write.rewrite.take().or(rewrite);
            steps.append(&mut write.steps);
        }
        let result;
        (result, (journal, ..)) = with_room(&host, (journal, steps, rewrite), |(journal, steps, rewrite)| {
            let is_rewritten = rewrite.take().map(|content| journal.rewrite(&content).map_err(io::Error::other));
            if is_rewritten.transpose()? == Some(true) { Ok(()) } else { journal.append(steps) }
        })
        .await;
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
        let content = self.content.lock();
        let from_start = content.entries.range((range.start_bound().cloned(), std::ops::Bound::Unbounded));
        Ok(from_start.take_while(|(index, _)| range.contains(index)).map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let (content, mut bytes) = (self.content.lock(), 0);
        let entries = content.entries.range(start..).take_while(|&(&index, entry)| {
            let has_room = bytes < MAX_REPLICATED_BYTES;
            bytes += entry.size_bytes();
            has_room && index < end
        });
        Ok(entries.map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.content.lock().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let content = self.content.lock();
        Ok(LogState {
            last_purged_log_id: content.last_purged.map(Into::into),
            last_log_id: content.last_id().map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.write(Step::Vote((*vote).into())).await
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
        self.write(Step::Purge(last.into())).await
    }
}
