//! The pending responses to a connection's Produce requests, in request order.

use std::collections::VecDeque;

use floodmark_host::Payload;
use floodmark_inspection::RequestTimer;
use floodmark_wire::Malformed;
use futures_util::FutureExt;

use crate::api::PendingResponse;

/// A connection is not read from while this many bytes of its Produce requests await their responses.
const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
/// Each request counts as at least this many bytes, which also bounds the number of pending requests.
const MIN_REQUEST_BYTES: usize = 8 << 10;

/// A queue of Produce responses that are waiting for their batches to be committed.
#[derive(Default)]
pub struct ProducePipeline {
    /// Each response, with the bytes that its request counts for, and the timer that records its latency when dropped.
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

    pub fn push(&mut self, response: PendingResponse<'static>, request_bytes: usize, timer: RequestTimer) {
        let bytes = request_bytes.max(MIN_REQUEST_BYTES);
        self.in_flight_bytes += bytes;
        self.responses.push_back((response, bytes, timer));
    }

    /// Waits for the first response, and appends those behind it that are also ready. It is safe to cancel.
    pub async fn next_responses(&mut self) -> Result<Payload, Malformed> {
        let mut ready = Payload::default();
        while let Some((response, bytes, _)) = self.responses.front_mut() {
            let response = if ready.is_empty() { Some(response.await) } else { response.now_or_never() };
            let Some(response) = response else { break };
            self.in_flight_bytes -= *bytes;
            self.responses.pop_front();
            ready.append(response?);
        }
        Ok(ready)
    }
}
