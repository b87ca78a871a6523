//! The request log: one line for each request, while `kafka.request.logger` is at DEBUG.

use floodmark_wire::RequestHead;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;
use tracing::Level;

use crate::connection::ClientInfo;
use crate::loggers::REQUEST_LOGGER;

/// A request that is being served. Its log line, with the time taken, is written when this is dropped.
pub struct LoggedRequest {
    description: String,
    started_at: Instant,
}

impl LoggedRequest {
    /// Returns `None` if the request log is off.
    pub fn begin(client: &ClientInfo, header: &RequestHead, bytes: usize) -> Option<Self> {
        tracing::enabled!(target: REQUEST_LOGGER, Level::DEBUG).then(|| {
            let RequestHead { api_key, version, correlation_id, client_id } = header;
            let remote = client.remote;
            let principal = &client.caller.principal;
            let api = ApiKey::try_from(*api_key).map_or_else(|_| api_key.to_string(), |api| format!("{api:?}"));
            let sender = format!("client={:?} from={remote} principal={principal}", client_id.as_str());
            let description = format!("request {api} v{version} id={correlation_id} {sender} bytes={bytes}");
            Self { description, started_at: Instant::now() }
        })
    }
}

impl Drop for LoggedRequest {
    fn drop(&mut self) {
        tracing::debug!(target: REQUEST_LOGGER, "{} took={:.3?}", self.description, self.started_at.elapsed());
    }
}
