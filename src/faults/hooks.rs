//! Connects the broker's hooks to the agent.

use std::sync::Arc;
use std::time::Duration;

use floodmark_broker::fault_hooks::{AcknowledgedWrite, BrokerHandle, FaultHooks, RequestFault};
use floodmark_host::{SocketReader, SocketWriter};
use floodmark_wire::RequestHead;
use futures_util::future::BoxFuture;

use crate::FaultAgent;
use crate::protocol::{NodeMessage, Peer};

pub struct BrokerHooks(pub Arc<FaultAgent>);

impl FaultHooks for BrokerHooks {
    fn on_broker_started(&self, broker: BrokerHandle) {
        *self.0.broker.lock() = Some(broker);
    }

    fn admit_client(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { self.0.links.to(Peer::Clients).wait_for_handshake().await })
    }

    fn wrap_client_reader(&self, reader: SocketReader) -> SocketReader {
        self.0.links.to(Peer::Clients).wrap_reader(reader)
    }

    fn wrap_client_writer(&self, writer: Box<dyn SocketWriter>) -> Box<dyn SocketWriter> {
        self.0.links.to(Peer::Clients).wrap_writer(writer)
    }

    fn choose_request_fault(&self, header: &RequestHead, topics: &dyn Fn() -> Vec<String>) -> Option<RequestFault> {
        self.0.request_rules.choose_fault(header, topics)
    }

    fn delay_request(&self, delay: Duration) -> BoxFuture<'_, ()> {
        Box::pin(self.0.request_rules.delay_request(delay))
    }

    fn tracks_writes(&self) -> bool {
        self.0.tracks_writes
    }

    fn on_write_acknowledged(&self, write: AcknowledgedWrite) {
        self.0.send(&NodeMessage::Acknowledged(write));
    }
}
