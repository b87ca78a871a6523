//! Carries out the faults that a test cluster injects into requests.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use floodmark_host::{Payload, SocketWriter};
use floodmark_wire::RequestHead;

use super::{ClientConnection, CloseReason};
use crate::broker::Broker;
use crate::fault_hooks::{FaultHooks, RequestFault, topics_of_request};

/// Takes the place of the socket for a response that is to be dropped.
struct DiscardingWriter;

#[async_trait]
impl SocketWriter for DiscardingWriter {
    async fn send(&mut self, _: Payload) -> io::Result<()> {
        Ok(())
    }
}

impl ClientConnection<'_> {
    /// Like [`Self::dispatch`], with whatever fault `hooks` chooses for the request.
    pub(super) async fn dispatch_with_faults(
        &mut self,
        broker: &Broker,
        hooks: &dyn FaultHooks,
        header: RequestHead,
        body: Bytes,
        size: usize,
    ) -> Result<(), CloseReason> {
        // A malformed request names no topic, and its handler reports the problem.
        let topics = || topics_of_request(broker, &header, body.clone()).unwrap_or_default();
        let injected_close = || CloseReason::Routine("a fault was injected".to_owned());
        match hooks.choose_request_fault(&header, &topics) {
            None => self.dispatch(header, body, size, None).await,
            Some(RequestFault::Error(error)) => self.dispatch(header, body, size, Some(&error)).await,
            Some(RequestFault::Delay(delay)) => {
                self.drain_pipeline().await?;
                hooks.delay_request(delay).await;
                self.dispatch(header, body, size, None).await
            }
            Some(RequestFault::CloseConnection) => Err(injected_close()),
            Some(RequestFault::DropResponse) => {
                self.drain_pipeline().await?;
                // The socket stays open until the request has taken effect.
                let _socket = std::mem::replace(&mut self.writer, Box::new(DiscardingWriter));
                self.dispatch(header, body, size, None).await?;
                self.drain_pipeline().await?;
                Err(injected_close())
            }
        }
    }
}
