//! A network on which the connections that this node dials are subject to the faults of their link.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use floodmark_host::{Address, Listener, Network, Socket};

use crate::link::Links;
use crate::protocol::Peer;

pub struct FaultyNetwork {
    pub inner: Arc<dyn Network>,
    pub links: Arc<Links>,
}

#[async_trait]
impl Network for FaultyNetwork {
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>> {
        self.inner.listen(address).await
    }

    async fn look_up(&self, name: &str) -> io::Result<Vec<String>> {
        self.inner.look_up(name).await
    }

    async fn connect(&self, address: &Address) -> io::Result<Socket> {
        let link = self.links.to(Peer::Port(address.port));
        link.wait_for_handshake().await;
        let Socket { reader, writer, remote } = self.inner.connect(address).await?;
        Ok(Socket { reader: link.wrap_reader(reader), writer: link.wrap_writer(writer), remote })
    }
}
