//! The replies to Produce requests that a connection is owed, in order.

use std::collections::VecDeque;

use floodmark_host::Payload;
use floodmark_inspection::Timing;
use floodmark_wire::Malformed;
use futures_util::FutureExt;

use crate::api::PendingReply;

/// No more is read from a connection while this much of its Produce requests is unanswered.
const MAX_BYTES: usize = 8 << 20;
/// Each request counts for at least this much.
const MIN_REQUEST_BYTES: usize = 8 << 10;

#[derive(Default)]
pub struct Pipeline {
    replies: VecDeque<(PendingReply<'static>, usize, Timing)>,
    bytes: usize,
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes < MAX_BYTES
    }

    pub fn push(&mut self, reply: PendingReply<'static>, request_bytes: usize, timing: Timing) {
        let bytes = request_bytes.max(MIN_REQUEST_BYTES);
        self.bytes += bytes;
        self.replies.push_back((reply, bytes, timing));
    }

    /// Waits for the first reply, and adds those behind it that are ready too. Nothing is lost if this is cancelled.
    pub async fn next_replies(&mut self) -> Result<Payload, Malformed> {
        let mut ready = Payload::default();
        while let Some((reply, bytes, _)) = self.replies.front_mut() {
            let Some(reply) = (if ready.is_empty() { Some(reply.await) } else { reply.now_or_never() }) else { break };
            self.bytes -= *bytes;
            self.replies.pop_front();
            ready.append(reply?);
        }
        Ok(ready)
    }
}
