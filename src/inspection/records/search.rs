//! Searches a topic's records, one short step at a time.
//!
//! No node keeps a search's state. The caller gets a cursor with each step, so it stops a search by not asking again.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use floodmark_replication::Replica;
use floodmark_wire::records::{Record, RecordFilter, RecordMatcher};
use floodmark_wire::{ApiError, Offset, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::scan::{RecordVisitor, scan};
use super::{LogPosition, MAX_RECORDS, READ_TIMEOUT, RecordView, TransactionState};
use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

const STEP_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordSearch {
    pub filter: RecordFilter,
    /// `None` searches every partition.
    pub partition: Option<i32>,
    pub from_offset: Option<Offset>,
    /// The offset before which the search ends in each partition.
    pub to_offset: Option<Offset>,
    /// Limits the search to this many offsets before that end.
    pub last: Option<u32>,
}

/// Where a search goes on.
#[derive(Clone, Default)]
pub struct SearchCursor {
    pub partition: i32,
    /// What is left to search of that partition. `None` if its search has not begun.
    pub offsets: Option<Range<Offset>>,
}

#[derive(Default)]
pub struct SearchStep {
    /// Each record comes with its partition's index.
    pub matches: Vec<(i32, RecordView)>,
    /// The partitions that could not be searched to their end, and why.
    pub skipped: Vec<(i32, ApiError)>,
    /// `None` once the search has ended.
    pub next: Option<SearchCursor>,
    /// How many offsets of the partitions are behind the search, and how many there are.
    pub done_offsets: i64,
    pub total_offsets: i64,
}

/// Asks a leader to search one partition for a while.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SearchRequest {
    id: PartitionId,
    search: RecordSearch,
    offsets: Option<Range<Offset>>,
    max_matches: usize,
    time: Duration,
}

struct MatchingRecords {
    matcher: RecordMatcher,
    found: Vec<RecordView>,
    max_matches: usize,
}

impl RecordVisitor for MatchingRecords {
    fn visit(&mut self, record: &Record<'_>, state: TransactionState) -> ControlFlow<()> {
        let is_marker = matches!(state, TransactionState::Marker(_));
        if !is_marker && self.matcher.matches(record.timestamp, record.key, record.value, || record.headers()) {
            if self.found.len() == self.max_matches {
                return ControlFlow::Break(());
            }
            self.found.push(RecordView::new(record, state));
        }
        ControlFlow::Continue(())
    }
}

impl InspectionRequest for SearchRequest {
    /// The matches, and the offsets that are left to search.
    type Response = Result<(Vec<RecordView>, Range<Offset>), ApiError>;
    const TIMEOUT: Duration = READ_TIMEOUT;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replica = inspector.broker.get()?.replicas.get(self.id)?;
        let deadline = Instant::now() + self.time;
        let search = async {
            let offsets = match self.offsets {
                Some(offsets) => offsets,
                None => self.search.offsets_in(&replica).await?,
            };
            let visitor = MatchingRecords {
                matcher: self.search.filter.matcher(),
                found: Vec::new(),
                max_matches: self.max_matches,
            };
            let (visitor, next) = scan(inspector, &replica, offsets.clone(), deadline, visitor).await?;
            Ok((visitor.found, next..offsets.end))
        };
        Some(search.await)
    }
}

impl RecordSearch {
    /// Whether nothing narrows the search down.
    pub fn is_empty(&self) -> bool {
        self.filter.is_empty() && self.from_offset.or(self.to_offset).is_none() && self.last.is_none()
    }

    /// A time can move the start, but not the end: a record with an early timestamp may lie anywhere in the log.
    async fn offsets_in(&self, replica: &Replica) -> Result<Range<Offset>, ApiError> {
        let first_in_time = self.filter.from_ms.map(LogPosition::Time);
        let start = self.from_offset.map(LogPosition::Offset).or(first_in_time);
        let start = start.unwrap_or(LogPosition::Offset(Offset(0))).resolve(replica).await?;
        let end = LogPosition::Offset(self.to_offset.unwrap_or(Offset(i64::MAX))).resolve(replica).await?;
        Ok(self.last.map_or(start, |count| start.max(end + -i64::from(count)))..end)
    }
}

impl AuthorizedView {
    /// Searches from `cursor` on, until it has a page of matches or a quarter of a second has passed.
    pub async fn search(
        &self,
        name: &str,
        search: RecordSearch,
        mut cursor: SearchCursor,
    ) -> Result<SearchStep, ApiError> {
        let topic = self.readable_topic(name)?;
        let partitions = match search.partition {
            Some(index) => self.partition_record(&topic, index).map(|_| index..index + 1)?,
            None => 0..topic.partition_count,
        };
        cursor.partition = cursor.partition.max(partitions.start);
        let deadline = Instant::now() + STEP_TIME;
        let mut step = SearchStep::default();
        while partitions.contains(&cursor.partition) && step.matches.len() < MAX_RECORDS && Instant::now() < deadline {
            let request = |id| SearchRequest {
                id,
                search: search.clone(),
                offsets: cursor.offsets.take(),
                max_matches: MAX_RECORDS - step.matches.len(),
                time: deadline - Instant::now(),
            };
            match self.request_from_leader(&topic, cursor.partition, request).await {
                Ok((matches, left)) => {
                    step.matches.extend(matches.into_iter().map(|record| (cursor.partition, record)));
                    cursor.offsets = Some(left).filter(|left| !left.is_empty());
                }
                Err(error) => {
                    step.skipped.push((cursor.partition, error));
                    cursor.offsets = None;
                }
            }
            if cursor.offsets.is_none() {
                cursor.partition += 1;
            }
        }

        let bounds = self.fetch_log_bounds([topic.id].into()).await;
        for index in partitions.clone() {
            let Some(log) = bounds.get(PartitionId::new(topic.id, index)) else { continue };
            let reached = match &cursor.offsets {
                _ if index < cursor.partition => log.high_watermark,
                Some(left) if index == cursor.partition => left.start.min(log.high_watermark).max(log.start),
                _ => log.start,
            };
            step.done_offsets += reached - log.start;
            step.total_offsets += log.high_watermark - log.start;
        }
        step.next = partitions.contains(&cursor.partition).then_some(cursor);
        Ok(step)
    }
}
