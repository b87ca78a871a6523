//! The history: one JSON object for each line, in the order in which things ended.
//!
//! Each kind of line is a type beside the code that records it, so a new workload brings its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "history.jsonl";

/// Microseconds since the run began.
pub type Micros = u64;

const MAX_RUN_LENGTH: Micros = 86_400_000_000;

pub fn seconds(time: Micros) -> f64 {
    time as f64 / 1e6
}

pub trait HistoryEvent: Serialize + DeserializeOwned {
    const KIND: &'static str;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OperationOutcome {
    Ok,
    /// It has certainly not taken effect, and never will.
    Failed,
    /// It may take effect at any time after it began.
    Unknown,
}

pub struct HistoryRecorder {
    start: Instant,
    path: PathBuf,
    /// The first failure takes the file's place.
    file: Mutex<io::Result<BufWriter<File>>>,
}

impl HistoryRecorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { start: Instant::now(), path: path.to_owned(), file: Mutex::new(Ok(BufWriter::new(file))) })
    }

    pub fn now(&self) -> Micros {
        self.start.elapsed().as_micros() as Micros
    }

    pub fn record<E: HistoryEvent>(&self, event: &E) {
        #[derive(Serialize)]
        struct Stamped<'a, E> {
            at_us: Micros,
            kind: &'static str,
            #[serde(flatten)]
            event: &'a E,
        }
        let mut file = self.file.lock();
        let Ok(writer) = &mut *file else { return };
        let line = serde_json::to_string(&Stamped { at_us: self.now(), kind: E::KIND, event }).map_err(io::Error::from);
        // In one piece, so that the file of an interrupted run ends with a whole line.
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

    pub fn read_so_far(&self) -> Result<History> {
        self.flush()?;
        let bytes = fs::read(&self.path).context("cannot read the history")?;
        // The last line may be only just arriving.
        let whole_lines = bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
        History::parse(str::from_utf8(&bytes[..whole_lines])?)
    }
}

pub struct History {
    lines: Vec<(LineHeader, String)>,
    kinds_read: Mutex<BTreeSet<&'static str>>,
}

#[derive(Deserialize)]
struct LineHeader {
    began_us: Option<Micros>,
    at_us: Micros,
    kind: String,
    partition: Option<String>,
}

/// A line's number, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineNumber(pub usize);

pub struct HistoryEntry<E> {
    pub line: LineNumber,
    pub at: Micros,
    event: E,
}

impl History {
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines: Vec<(LineHeader, String)> = Vec::new();
        for (number, text) in (1..).zip(text.trim_start_matches('\u{feff}').trim_end().lines()) {
            let stamp: LineHeader =
                serde_json::from_str(text).with_context(|| format!("line {number} is unreadable"))?;
            let is_in_order = lines.last().is_none_or(|(last, _)| last.at_us <= stamp.at_us);
            ensure!(is_in_order, "line {number} is at {} us, earlier than the line before it", stamp.at_us);
            ensure!(stamp.at_us < MAX_RUN_LENGTH, "line {number} is at {} us, which is more than a day", stamp.at_us);
            lines.push((stamp, text.to_owned()));
        }
        Ok(Self { lines, kinds_read: Mutex::default() })
    }

    pub fn entries<E: HistoryEvent>(&self) -> Result<Vec<HistoryEntry<E>>> {
        self.kinds_read.lock().insert(E::KIND);
        let lines = (1..).zip(&self.lines).filter(|(_, (stamp, _))| stamp.kind == E::KIND);
        let parse = |(number, (stamp, text)): (usize, &(LineHeader, String))| {
            let event = serde_json::from_str(text).with_context(|| format!("line {number} is no {}", E::KIND))?;
            Ok(HistoryEntry { line: LineNumber(number), at: stamp.at_us, event })
        };
        lines.map(parse).collect()
    }

    /// For after the checks: a line that none of them has asked for would otherwise be passed over in silence.
    pub fn require_all_read(&self) -> Result<()> {
        let read = self.kinds_read.lock();
        match (1..).zip(&self.lines).find(|(_, (stamp, _))| !read.contains(&*stamp.kind)) {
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

    /// From when it began, if it says, to when it ended.
    pub fn span(&self, line: LineNumber) -> RangeInclusive<Micros> {
        let LineHeader { began_us, at_us, .. } = self.lines[line.0 - 1].0;
        began_us.unwrap_or(at_us)..=at_us
    }

    pub fn end_time(&self) -> Micros {
        self.lines.last().map_or(0, |(stamp, _)| stamp.at_us)
    }
}

impl<E> Deref for HistoryEntry<E> {
    type Target = E;

    fn deref(&self) -> &E {
        &self.event
    }
}
