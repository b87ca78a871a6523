//! What a leader remembers about one partition that it streams to one follower: how far it has sent, and how much of
//! that the follower has yet to report.

use std::collections::VecDeque;

use floodmark_wire::Offset;

use crate::protocol::{FetchPosition, LeaderUpdate, StreamId};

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

    /// Records a response with `update`, and with `bytes` of records that end at `end_offset`.
    pub fn record_sent(&mut self, update: LeaderUpdate, end_offset: Offset, bytes: usize) {
        self.last_update = update;
        self.next_offset = end_offset;
        self.in_flight.push_back((end_offset, bytes));
        self.in_flight_bytes += bytes;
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
