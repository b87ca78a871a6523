//! SaslHandshake and SaslAuthenticate, both in the proper order and out of it.

use floodmark_wire::text;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text(mechanism))
}

fn authenticate(message: &'static str) -> SaslAuthenticateRequest {
    SaslAuthenticateRequest::default().with_auth_bytes(message.into())
}

pub async fn run(client: &mut ParityClient) {
    client.log_in(Some("admin")).await;
    client.retry_on_all_brokers_until(12, &metadata(&[]), |response| response.brokers.len() == 3).await;
    client.record_all_versions("authenticate with no handshake", |_| authenticate("\0admin\0admin-password")).await;
    for (version, mechanism) in [(0, "PLAIN"), (1, "PLAIN"), (0, "GSSAPI"), (1, "GSSAPI"), (1, "plain")] {
        client.log_in(None).await;
        client.record_at(mechanism, version, handshake(mechanism)).await;
    }
    for (step, message) in [
        ("right", "\0alice\0alice-password"),
        ("as oneself", "alice\0alice\0alice-password"),
        ("as another", "admin\0alice\0alice-password"),
        ("wrong password", "\0alice\0admin-password"),
        ("unknown user", "\0eve\0alice-password"),
        ("no password", "\0alice\0"),
        ("nothing", ""),
    ] {
        for version in 0..=2 {
            client.log_in(None).await;
            client.call_unrecorded(1, &handshake("PLAIN")).await;
            client.record_at(step, version, authenticate(message)).await;
        }
    }
    client.log_in(Some("admin")).await;
}
