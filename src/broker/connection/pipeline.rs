//! The replies to Produce requests that a connection is owed, in order.

use std::collections::VecDeque;

use floodmark_host::Payload;
use floodmark_inspection::RequestTimer;
use floodmark_wire::Malformed;
use futures_util::FutureExt;

use crate::api::PendingResponse;

/// No more is read from a connection while this much of its Produce requests is unanswered.
const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
/// Each request counts for at least this much.
const MIN_REQUEST_BYTES: usize = 8 << 10;

#[derive(Default)]
pub struct ProducePipeline {
    responses: VecDeque<(PendingResponse<'static>, usize, RequestTimer)>,
    in_flight_bytes: usize,
}

impl ProducePipeline {
    pub fn is_empty(&self) -> bool {
        self.responses.is_empty()
    }

    pub fn has_capacity(&self) -> bool {
        self.in_flight_bytes < MAX_IN_FLIGHT_BYTES
    }

    pub fn push(&mut self, reply: PendingResponse<'static>, request_bytes: usize, timing: RequestTimer) {
        let bytes = request_bytes.max(MIN_REQUEST_BYTES);
        self.in_flight_bytes += bytes;
        self.responses.push_back((reply, bytes, timing));
    }

    /// Waits for the first reply, and adds those behind it that are ready too. Nothing is lost if this is cancelled.
    pub async fn next_responses(&mut self) -> Result<Payload, Malformed> {
        let mut ready = Payload::default();
        while let Some((reply, bytes, _)) = self.responses.front_mut() {
            let Some(reply) = (if ready.is_empty() { Some(reply.await) } else { reply.now_or_never() }) else { break };
            self.in_flight_bytes -= *bytes;
            self.responses.pop_front();
            ready.append(reply?);
        }
        Ok(ready)
    }
}
