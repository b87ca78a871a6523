//! The points at which a test cluster injects faults into a broker. No setting installs them: only a program that builds
//! the node can, and `floodmark serve` does not.

mod handle;
mod requests;

use std::time::Duration;

use floodmark_host::{SocketReader, SocketWriter};
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, RequestHead};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use handle::BrokerHandle;
pub(crate) use requests::topics_of_request;
pub use requests::{APIS_WITH_ERRORS, APIS_WITH_TOPICS, has_error_only_in_topics};

/// What a broker asks and tells the fault injector.
pub trait FaultHooks: Send + Sync {
    fn on_broker_started(&self, broker: BrokerHandle);
    /// Returns when a new client's first request may be served.
    fn admit_client(&self) -> BoxFuture<'_, ()>;
    fn wrap_client_reader(&self, reader: SocketReader) -> SocketReader;
    fn wrap_client_writer(&self, writer: Box<dyn SocketWriter>) -> Box<dyn SocketWriter>;
    /// `topics` decodes the request, and returns the topics that it is about.
    fn choose_request_fault(&self, header: &RequestHead, topics: &dyn Fn() -> Vec<String>) -> Option<RequestFault>;
    /// Carries out a [`RequestFault::Delay`]. It returns early if the fault is healed.
    fn delay_request(&self, delay: Duration) -> BoxFuture<'_, ()>;
    /// Whether [`Self::on_write_acknowledged`] is wanted.
    fn tracks_writes(&self) -> bool;
    /// Called before the response is sent, or with acks=0 after the append.
    fn on_write_acknowledged(&self, write: AcknowledgedWrite);
}

/// What happens to one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RequestFault {
    Error(InjectedError),
    Delay(Duration),
    /// The connection is closed, and the request has no effect.
    CloseConnection,
    /// The request takes effect, and the connection is closed in place of the response.
    DropResponse,
}

/// An error that a handler reports in place of a refused authorization. It therefore comes in the right field of every
/// version of the response, and the request has no effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InjectedError {
    pub code: i16,
    /// If the response has an error for each topic, only this topic gets it.
    pub topic: Option<String>,
}

impl InjectedError {
    pub(crate) fn code(&self) -> ErrorCode {
        ErrorCode::try_from_code(self.code).unwrap_or(ErrorCode::UnknownServerError)
    }
}

/// A batch that a producer has been told is written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AcknowledgedWrite {
    pub client_id: String,
    pub acks: i16,
    pub is_idempotent: bool,
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub base_offset: Offset,
    pub end_offset: Offset,
}
