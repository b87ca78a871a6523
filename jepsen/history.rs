//! The history of a run: a file with one JSON object on each line, in the order in which the operations ended.
//!
//! Each kind of line is a [`HistoryEvent`] type, defined beside the code that records it, so a new workload brings its
//! own kinds.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::thread::{self, ThreadId};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "history.jsonl";

/// Microseconds since the run began.
pub type Micros = u64;

/// One day. A history with a later timestamp is refused.
const MAX_RUN_LENGTH: Micros = 86_400_000_000;

pub fn seconds(time: Micros) -> f64 {
    time as f64 / 1e6
}

/// A type that is stored as one line of the history. Its fields become keys of that line.
pub trait HistoryEvent: Serialize + DeserializeOwned {
    /// The value of the line's `kind` key.
    const KIND: &'static str;
}

/// What a client knows about the result of an operation, like Jepsen's `:ok`, `:fail` and `:info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OperationOutcome {
    /// The operation was acknowledged.
    Ok,
    /// The operation has certainly not taken effect, and never will.
    Failed,
    /// The operation may take effect at any time after it began, or never.
    Unknown,
}

/// Appends events to the history file, and is the clock of the run. All threads share one recorder.
pub struct HistoryRecorder {
    start: Instant,
    path: PathBuf,
    /// The open file, or the first write error, which [`Self::flush`] then reports.
    file: Mutex<io::Result<BufWriter<File>>>,
    /// The kind and the fields of each operation that has begun and not ended, by its key.
    unfinished_operations: Mutex<BTreeMap<u64, (&'static str, serde_json::Value)>>,
    ignored_threads: Mutex<Vec<ThreadId>>,
}

impl HistoryRecorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self {
            start: Instant::now(),
            path: path.to_owned(),
            file: Mutex::new(Ok(BufWriter::new(file))),
            unfinished_operations: Mutex::default(),
            ignored_threads: Mutex::default(),
        })
    }

    pub fn now(&self) -> Micros {
        self.start.elapsed().as_micros() as Micros
    }

    pub fn record<E: HistoryEvent>(&self, event: &E) {
        if !self.is_thread_ignored() {
            self.append(E::KIND, event);
        }
    }

    /// Call this before a client library is given an operation. If [`Self::end`] never follows, `unknown` is recorded at
    /// the end of the run. `key` must be unique in the run.
    pub fn begin<E: HistoryEvent>(&self, key: u64, unknown: &E) {
        self.unfinished_operations.lock().insert(key, (E::KIND, serde_json::json!(unknown)));
    }

    /// Records how the operation `key` has ended.
    pub fn end<E: HistoryEvent>(&self, key: u64, event: &E) {
        let mut unfinished = self.unfinished_operations.lock();
        if !self.is_thread_ignored() {
            unfinished.remove(&key);
            self.append(E::KIND, event);
        }
    }

    pub fn record_unfinished_operations(&self) {
        for (kind, event) in std::mem::take(&mut *self.unfinished_operations.lock()).into_values() {
            self.append(kind, &event);
        }
    }

    /// Drops whatever `thread` records from now on.
    pub fn ignore_thread(&self, thread: ThreadId) {
        self.ignored_threads.lock().push(thread);
    }

    fn is_thread_ignored(&self) -> bool {
        self.ignored_threads.lock().contains(&thread::current().id())
    }

    /// The timestamp is taken under the lock, so that the lines are in order of time.
    fn append(&self, kind: &'static str, event: &impl Serialize) {
        #[derive(Serialize)]
        struct Stamped<'a, E> {
            at_us: Micros,
            kind: &'static str,
            #[serde(flatten)]
            event: &'a E,
        }
        let mut file = self.file.lock();
        let Ok(writer) = &mut *file else { return };
        let line = serde_json::to_string(&Stamped { at_us: self.now(), kind, event }).map_err(io::Error::from);
        // Write the line in one piece, so that the file of an interrupted run ends with a whole line.
        if let Err(error) = line.and_then(|line| writer.write_all((line + "\n").as_bytes())) {
            *file = Err(error);
        }
    }

    pub fn flush(&self) -> Result<()> {
        match &mut *self.file.lock() {
            Ok(writer) => writer.flush().context("cannot write the history"),
            Err(error) => anyhow::bail!("cannot write the history: {error}"),
        }
    }

    /// Reads back what has been recorded, while the run goes on.
    pub fn read_so_far(&self) -> Result<History> {
        self.flush()?;
        let bytes = fs::read(&self.path).context("cannot read the history")?;
        // Another thread may be in the middle of writing the last line.
        let whole_lines = bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
        History::parse(str::from_utf8(&bytes[..whole_lines])?)
    }
}

/// A history that has been read from its file. Only the header of each line is parsed until a check asks for the rest.
pub struct History {
    lines: Vec<(LineHeader, String)>,
    /// The kinds that [`Self::entries`] has been called for.
    kinds_read: Mutex<BTreeSet<&'static str>>,
}

/// The keys that have the same meaning in every kind of line.
#[derive(Deserialize)]
struct LineHeader {
    began_us: Option<Micros>,
    /// When the operation ended.
    at_us: Micros,
    kind: String,
    partition: Option<String>,
}

/// The number of a line in the history file, starting at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineNumber(pub usize);

/// An event with its position in the history. It dereferences to the event.
pub struct HistoryEntry<E> {
    pub line: LineNumber,
    /// When the operation ended.
    pub at: Micros,
    event: E,
}

impl History {
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines: Vec<(LineHeader, String)> = Vec::new();
        for (number, text) in (1..).zip(text.trim_start_matches('\u{feff}').trim_end().lines()) {
            let header: LineHeader =
                serde_json::from_str(text).with_context(|| format!("line {number} is unreadable"))?;
            let is_in_order = lines.last().is_none_or(|(last, _)| last.at_us <= header.at_us);
            ensure!(is_in_order, "line {number} is at {} us, earlier than the line before it", header.at_us);
            ensure!(header.at_us < MAX_RUN_LENGTH, "line {number} is at {} us, which is more than a day", header.at_us);
            lines.push((header, text.to_owned()));
        }
        Ok(Self { lines, kinds_read: Mutex::default() })
    }

    /// Parses all lines of the kind `E`, in the order of the file.
    pub fn entries<E: HistoryEvent>(&self) -> Result<Vec<HistoryEntry<E>>> {
        self.kinds_read.lock().insert(E::KIND);
        let lines = (1..).zip(&self.lines).filter(|(_, (header, _))| header.kind == E::KIND);
        let parse = |(number, (header, text)): (usize, &(LineHeader, String))| {
            let event =
                serde_json::from_str(text).with_context(|| format!("line {number} is not a valid {}", E::KIND))?;
            Ok(HistoryEntry { line: LineNumber(number), at: header.at_us, event })
        };
        lines.map(parse).collect()
    }

    /// Fails if there is a line of a kind that no check has read, which would otherwise be ignored silently. Call this
    /// after all the checks.
    pub fn require_all_read(&self) -> Result<()> {
        let kinds_read = self.kinds_read.lock();
        match (1..).zip(&self.lines).find(|(_, (header, _))| !kinds_read.contains(&*header.kind)) {
            Some((number, (LineHeader { kind, .. }, _))) => {
                anyhow::bail!("line {number} is of the unknown kind {kind:?}")
            }
            None => Ok(()),
        }
    }

    pub fn text(&self, line: LineNumber) -> &str {
        &self.lines[line.0 - 1].1
    }

    pub fn kind(&self, line: LineNumber) -> &str {
        &self.lines[line.0 - 1].0.kind
    }

    pub fn partition(&self, line: LineNumber) -> Option<&str> {
        self.lines[line.0 - 1].0.partition.as_deref()
    }

    /// The time from the start of a line's operation to its end. A line without `began_us` is a single instant.
    pub fn span(&self, line: LineNumber) -> RangeInclusive<Micros> {
        let LineHeader { began_us, at_us, .. } = self.lines[line.0 - 1].0;
        began_us.unwrap_or(at_us)..=at_us
    }

    pub fn end_time(&self) -> Micros {
        self.lines.last().map_or(0, |(header, _)| header.at_us)
    }
}

impl<E> Deref for HistoryEntry<E> {
    type Target = E;

    fn deref(&self) -> &E {
        &self.event
    }
}
