//! What cleaning has done to a log that its segments do not show.

use floodmark_wire::Offset;
use floodmark_wire::records::checksum;
use serde::{Deserialize, Serialize};

pub(crate) const FILE_NAME: &str = "cleaning-marks";
const MAX_GRAVES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaned {
    /// The records before this are deleted, though a segment may still hold them.
    pub start: Offset,
    /// No key has two records before this.
    pub compacted_end: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    pub cleaned: Cleaned,
    /// The end of the last empty batch that was appended, and not made by compaction here.
    pub fillers_end: Option<Offset>,
    /// Oldest first.
    pub graves: Vec<Grave>,
}

/// The tombstones before `until` had all been through a compaction by `dug_ms`, and some are still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grave {
    pub until: Offset,
    pub dug_ms: i64,
}

impl Marks {
    pub fn cut(&mut self, end: Offset) {
        let Cleaned { start, compacted_end } = self.cleaned;
        self.cleaned = Cleaned { start: start.min(end), compacted_end: compacted_end.min(end) };
        self.graves.iter_mut().for_each(|grave| grave.until = grave.until.min(end));
    }

    /// When there are too many, one gives way to its successor, which only makes its tombstones stay longer.
    pub fn dig(&mut self, grave: Grave) {
        self.graves.push(grave);
        let span = |&at: &usize| self.graves[at + 1].dug_ms.saturating_sub(self.graves[at - 1].dug_ms);
        if let Some(at) = (1..MAX_GRAVES).filter(|_| self.graves.len() > MAX_GRAVES).min_by_key(span) {
            self.graves.remove(at);
        }
    }

    /// Lines of numbers, and their checksum: a wrong digit here would delete records.
    pub fn render(&self) -> String {
        let fillers_end = self.fillers_end.map(|end| format!(" {end}")).unwrap_or_default();
        let head = format!("{} {}{fillers_end}\n", self.cleaned.start, self.cleaned.compacted_end);
        let text = self.graves.iter().fold(head, |text, grave| format!("{text}{} {}\n", grave.until, grave.dug_ms));
        format!("{text}{}", checksum(text.as_bytes()))
    }

    pub fn parse(content: &[u8]) -> Option<Self> {
        let (text, _) = str::from_utf8(content).ok()?.rsplit_once('\n')?;
        let mut lines = text.lines().map(|line| line.split(' ').map_while(|number| number.parse::<i64>().ok()));
        let mut head = lines.next()?.map(Offset);
        let (cleaned, fillers_end) = (Cleaned { start: head.next()?, compacted_end: head.next()? }, head.next());
        let graves = lines.map_while(|mut line| Some(Grave { until: Offset(line.next()?), dug_ms: line.next()? }));
        let marks = Self { cleaned, fillers_end, graves: graves.collect() };
        (marks.render().as_bytes() == content).then_some(marks)
    }
}
