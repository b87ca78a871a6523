//! The scenarios for a cluster that requires SASL authentication and enforces ACLs.

mod acls;
mod every_api;
mod logins;
mod probes;
mod quotas;
mod refusals;
mod share_topics;
mod streams_topics;
mod tokens;
mod users;

use crate::scenarios::{Scenario, scenarios};

pub const ALL: &[(&str, Scenario)] =
    scenarios![logins, acls, users, quotas, refusals, tokens, streams_topics, share_topics];

/// The common settings, followed by the ones that turn on SASL/PLAIN and ACLs.
pub fn settings() -> Vec<&'static str> {
    let security = [
        "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "inter.broker.listener.name=PLAINTEXT",
        "sasl.enabled.mechanisms=PLAIN",
        "sasl.mechanism.inter.broker.protocol=PLAIN",
        "sasl.mechanism.controller.protocol=PLAIN",
        "listener.name.plaintext.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
         username=\"admin\" password=\"admin-password\" user_admin=\"admin-password\" user_nobody=\"nobody-password\" \
         user_viewer=\"viewer-password\" user_member=\"member-password\" user_alice=\"alice-password\";",
        "listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
         username=\"admin\" password=\"admin-password\" user_admin=\"admin-password\";",
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:admin",
        "delegation.token.secret.key=token-secret",
    ];
    [&crate::SETTINGS[..], &security].concat()
}
