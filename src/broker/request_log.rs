//! A line for each request, while its logger is at DEBUG.

use floodmark_wire::RequestHead;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;
use tracing::Level;

use crate::connection::ClientInfo;
use crate::loggers::REQUEST_LOGGER;

/// The line is written when this is dropped.
pub struct LoggedRequest {
    description: String,
    started_at: Instant,
}

impl LoggedRequest {
    pub fn begin(client: &ClientInfo, head: &RequestHead, bytes: usize) -> Option<Self> {
        tracing::enabled!(target: REQUEST_LOGGER, Level::DEBUG).then(|| {
            let RequestHead { api_key, version, correlation_id, client_id } = head;
            let (remote, principal) = (client.remote, &client.caller.principal);
            let api = ApiKey::try_from(*api_key).map_or_else(|_| api_key.to_string(), |api| format!("{api:?}"));
            let who = format!("client={:?} from={remote} principal={principal}", client_id.as_str());
            let what = format!("request {api} v{version} id={correlation_id} {who} bytes={bytes}");
            Self { description: what, started_at: Instant::now() }
        })
    }
}

impl Drop for LoggedRequest {
    fn drop(&mut self) {
        tracing::debug!(target: REQUEST_LOGGER, "{} took={:.3?}", self.description, self.started_at.elapsed());
    }
}
