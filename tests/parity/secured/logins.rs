//! SaslHandshake and SaslAuthenticate, in and out of turn.

use floodmark_wire::text;
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text(mechanism))
}

fn authenticate(message: &'static str) -> SaslAuthenticateRequest {
    SaslAuthenticateRequest::default().with_auth_bytes(message.into())
}

pub async fn run(talk: &mut Talk) {
    talk.log_in(Some("admin")).await;
    talk.until_all(12, &metadata(&[]), |reply| reply.brokers.len() == 3).await;
    talk.each("authenticate with no handshake", |_| authenticate("\0admin\0admin-password")).await;
    for (version, mechanism) in [(0, "PLAIN"), (1, "PLAIN"), (0, "GSSAPI"), (1, "GSSAPI"), (1, "plain")] {
        talk.log_in(None).await;
        talk.ask(mechanism, version, handshake(mechanism)).await;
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
            talk.log_in(None).await;
            talk.quietly(1, &handshake("PLAIN")).await;
            talk.ask(step, version, authenticate(message)).await;
        }
    }
    talk.log_in(Some("admin")).await;
}
