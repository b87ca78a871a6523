//! What a leader remembers about one partition that it streams to one follower: how far it has sent, and how much of
//! that the follower has yet to report.

use std::collections::VecDeque;

use floodmark_wire::Offset;

use crate::protocol::{FetchPosition, LeaderUpdate, StreamId};

/// `lead_bytes` stays between this and its negative, so that it soon reflects a change in either rate.
const MAX_LEAD_BYTES: i64 = 8 << 20;

/// A follower's standing fetch of one partition.
pub struct FetchStream {
    pub id: StreamId,
    /// The follower's last report.
    pub position: FetchPosition,
    /// The high watermark and directives that the follower already has, or that are on their way to it.
    pub last_update: LeaderUpdate,
    /// Whether the partition is in its session's queue.
    pub is_due: bool,
    /// Whether the next response is being read from the disk.
    pub has_disk_job: bool,
    next_offset: Offset,
    /// The end offset and the size of each response that the follower has not reported yet, oldest first.
    in_flight: VecDeque<(Offset, usize)>,
    in_flight_bytes: usize,
    window_bytes: usize,
    /// The bytes sent on this stream, minus twice the bytes appended to the log since the stream began.
    lead_bytes: i64,
    /// The log's total of appended bytes when `lead_bytes` was last lowered.
    seen_appended_bytes: Option<u64>,
}

impl FetchStream {
    pub fn new(id: StreamId, position: FetchPosition, window_bytes: usize) -> Self {
        let FetchPosition { high_watermark, directives, .. } = position;
        Self {
            id,
            position,
            last_update: LeaderUpdate { high_watermark, directives, ..LeaderUpdate::default() },
            is_due: false,
            has_disk_job: false,
            next_offset: position.end.end_offset,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            window_bytes,
            lead_bytes: MAX_LEAD_BYTES,
            seen_appended_bytes: None,
        }
    }

    /// The first offset that has not been sent.
    pub fn next_offset(&self) -> Offset {
        self.next_offset
    }

    /// Whether the follower must report before it is sent more records. One response is always allowed, however small
    /// the window.
    pub fn is_window_full(&self) -> bool {
        !self.in_flight.is_empty() && self.in_flight_bytes >= self.window_bytes
    }

    /// Whether the stream is going at least twice as fast as the log grows. Only then may it be slowed down.
    /// `appended_bytes` is [`Log::appended_bytes`](floodmark_storage::Log::appended_bytes).
    pub fn is_outrunning_producers(&mut self, appended_bytes: u64) -> bool {
        let seen_bytes = self.seen_appended_bytes.replace(appended_bytes).unwrap_or(appended_bytes);
        let growth = appended_bytes.saturating_sub(seen_bytes) as i64;
        self.lead_bytes = (self.lead_bytes - 2 * growth).max(-MAX_LEAD_BYTES);
        self.lead_bytes > 0
    }

    /// Records a response with `update`, and with `bytes` of records that end at `end_offset`.
    pub fn record_sent(&mut self, update: LeaderUpdate, end_offset: Offset, bytes: usize) {
        self.last_update = update;
        self.next_offset = end_offset;
        self.in_flight.push_back((end_offset, bytes));
        self.in_flight_bytes += bytes;
        self.lead_bytes = (self.lead_bytes + bytes as i64).min(MAX_LEAD_BYTES);
    }

    /// Records the follower's new position, which frees the window of the responses that it covers.
    pub fn record_report(&mut self, position: FetchPosition) {
        // A follower that has moved to a new epoch is about to replace this stream. The leader's log may have been
        // truncated between the two epochs, so `next_offset` must never be used in the new one.
        if position.leader_epoch != self.position.leader_epoch {
            return;
        }
        self.position = position;
        while let Some((_, bytes)) = self.in_flight.pop_front_if(|(end, _)| *end <= position.end.end_offset) {
            self.in_flight_bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_may_be_slowed_only_while_it_goes_twice_as_fast_as_its_log_grows() {
        const MB: usize = 1 << 20;
        let mut stream = FetchStream::new(StreamId(0), FetchPosition::default(), usize::MAX);
        let mut appended_bytes = 0;
        let mut is_outrunning_after = |sent_bytes: usize, grown_bytes: usize| {
            for _ in 0..20 {
                stream.record_sent(LeaderUpdate::default(), Offset(0), sent_bytes);
                appended_bytes += grown_bytes as u64;
                stream.is_outrunning_producers(appended_bytes);
            }
            stream.is_outrunning_producers(appended_bytes)
        };
        assert!(is_outrunning_after(100 * MB, 0));
        assert!(!is_outrunning_after(MB, MB));
        assert!(is_outrunning_after(3 * MB, MB));
    }
}
