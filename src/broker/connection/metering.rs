//! Finds the meter that counts a connection's requests.

use std::sync::Arc;

use floodmark_inspection::{ClientMeter, ClientSoftware, ClientTable, ConnectedClient};
use floodmark_security::Caller;

/// A client is known by its client id, and each request carries its own. Nearly every connection keeps to one.
pub struct Metering {
    /// `None` before the first request.
    client: Option<ConnectedClient>,
    /// What the client called itself before it logged in, when it had no meter yet.
    software_before_login: Option<ClientSoftware>,
}

impl Metering {
    pub fn new(software_before_login: Option<ClientSoftware>) -> Self {
        Self { client: None, software_before_login }
    }

    /// Counts this connection as one of `client_id`'s from now on, and returns that client's meter.
    pub fn begin_request(&mut self, clients: &ClientTable, caller: &Caller, client_id: &str) -> Arc<ClientMeter> {
        self.client.take_if(|client| !client.0.has_client_id(client_id));
        let ConnectedClient(meter) = self.client.get_or_insert_with(|| clients.connect(caller, client_id));
        if let Some(software) = self.software_before_login.take() {
            meter.set_software(software);
        }
        meter.clone()
    }

    pub fn record_response(&self, bytes: usize) {
        if let Some(ConnectedClient(meter)) = &self.client {
            meter.record_response(bytes);
        }
    }
}
