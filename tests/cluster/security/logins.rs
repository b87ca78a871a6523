//! Tests of SASL authentication: PLAIN, SCRAM, OAUTHBEARER and re-authentication.

use kafka_protocol::messages::*;
use serde_json::json;

use super::assert_contains;
use crate::harness::{Process, floodmark, wait_until};
use crate::secured::{MECHANISMS, SecuredCluster, TokenIssuer};
use crate::session::Socket;

#[test]
fn each_sasl_mechanism_accepts_only_the_right_password_and_no_secret_is_ever_shown() {
    let secured = SecuredCluster::start(
        1,
        "SASL_SSL",
        &[
            "ssl.key.password=key-password",
            "sasl.oauthbearer.token.endpoint.url=file:/t?url-password",
            "backup.password=odd-password",
        ],
    );
    secured.cluster.run("configs set --loggers 1 root=DEBUG kafka.request.logger=DEBUG");
    secured.cluster.run("acls allow User:alice all --topic t");
    let mut all_output = String::new();
    for mechanism in MECHANISMS {
        let alice = secured.client_properties("alice", mechanism);
        secured.command_with(&alice, &format!("produce t {mechanism}")).output();
        let wrong_password_error =
            secured.command_with(&alice.replace("alice-password", "wrong-password"), "topics list").error_line();
        if mechanism != "OAUTHBEARER" {
            assert_contains(&wrong_password_error, "the user name or the password is wrong");
            let swapped = alice.replace("\"alice\"", "\"swapped-password\"");
            assert_eq!(
                secured.command_with(&swapped, "topics list").error_line(),
                wrong_password_error,
                "the error reveals whether the user exists"
            );
        }
        all_output += &wrong_password_error;
        all_output += &secured.command_with(&alice.replace("\";", ";"), "topics list").error_line();
    }
    assert_eq!(secured.cluster.run("consume t --from-beginning --until-end"), MECHANISMS.join("\n") + "\n");
    all_output += &secured.cluster.run("configs describe --broker 1 --all");
    assert_contains(&all_output, "sasl.jaas.config");
    all_output += &(secured.cluster.log(1) + &secured.cluster.process.stderr());
    assert_contains(&all_output, "the password of User:alice is wrong");
    // Every password here ends in `-password`, and every JWT begins with `eyJ`.
    assert_eq!(
        Vec::from_iter(all_output.lines().filter(|line| line.contains("-password") || line.contains("eyJ"))),
        [""; 0]
    );
}

#[test]
fn the_first_user_comes_from_the_file_until_the_metadata_has_a_password_for_it() {
    let mut secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    let admin = secured.client_properties("admin", "SCRAM-SHA-256");
    let alice = secured.client_properties("alice", "SCRAM-SHA-512");
    secured.command_with(&admin, "users list").output();
    secured.cluster.command("users set admin", "new,=é\r\n").output();
    secured.cluster.process.stop();
    let mut node =
        Process::start(floodmark().arg("serve").arg(secured.cluster.data_directory(1).with_extension("properties")));
    node.wait_for_output("is ready");
    secured.command_with(&admin, "users list").error_line();
    let admin = admin.replace("admin-password", "new,=é");
    secured.command_with(&alice, "topics list").output();
    let bob_by_plain = secured.client_properties("alice", "PLAIN").replace("alice", "bob");
    secured.cluster.command_config = Some(secured.cluster.write_file("new.properties", &admin));
    secured.cluster.command("users set bob", "bob-password").output();
    secured.command_with(&bob_by_plain, "topics list").output();
    secured.cluster.command("users set bob --mechanism SCRAM-SHA-512", "changed").output();
    secured.command_with(&bob_by_plain, "topics list").error_line();
    secured.command_with(&admin, "users delete alice").output();
    secured.command_with(&alice, "topics list").error_line();
}

#[test]
fn a_token_needs_valid_times_audience_issuer_and_signature_and_key_rotation_is_followed() {
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    let list_users_with = |token: &str| {
        let file = secured.authority.write_file("token", token);
        let properties = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n";
        secured.command_with(&format!("{properties}sasl.oauthbearer.token.endpoint.url=file:{file}"), "users list")
    };
    let good = secured.issuer.token("admin", json!({}));
    list_users_with(&good).output();
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap());
    for (token, reason) in [
        (secured.issuer.token("admin", json!({ "exp": 1 })), "it has expired"),
        (secured.issuer.token("admin", json!({ "nbf": 1u64 << 40 })), "it is not valid yet"),
        (secured.issuer.token("admin", json!({ "aud": "other" })), "its audience"),
        (secured.issuer.token("admin", json!({ "iss": "other" })), "its issuer"),
        (secured.issuer.token("", json!({})), "it has no claim"),
        (TokenIssuer::start().token("admin", json!({})), "its signature"),
        (unsigned, "it is not a signed JWT"),
    ] {
        assert_contains(&list_users_with(&token).error_line(), "invalid_token");
        wait_until(reason, || secured.cluster.log(1).contains(reason));
    }
    secured.issuer.rotate();
    wait_until("the new key is fetched", || {
        list_users_with(&secured.issuer.token("admin", json!({}))).wait().success()
    });
    list_users_with(&good).error_line();
}

#[test]
fn a_token_for_any_audience_and_from_any_issuer_is_accepted_once_both_checks_are_waived() {
    let waivers = [
        "sasl.oauthbearer.expected.audience=",
        "sasl.oauthbearer.expected.issuer=",
        "sasl.oauthbearer.allow.unverified.audience=true",
        "sasl.oauthbearer.allow.unverified.issuer=true",
    ];
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &waivers);
    let file = secured.authority.write_file("token", &secured.issuer.token("admin", json!({ "aud": "a", "iss": "b" })));
    let properties = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n";
    secured
        .command_with(&format!("{properties}sasl.oauthbearer.token.endpoint.url=file:{file}"), "users list")
        .output();
}

#[test]
fn deleting_a_user_closes_its_connections_on_every_broker_and_changing_its_password_does_not() {
    let secured = SecuredCluster::start(2, "SASL_PLAINTEXT", &[]);
    secured.cluster.command("users set bob", "bob-password").output();
    secured.wait_until_all_brokers_list("users", "bob", 2);
    let log_in = |port: u16, user: &str| {
        let mut socket = Socket::connect(port);
        socket.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1, 1);
        let message = format!("\0{user}\0{user}-password");
        assert_eq!(
            socket.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 1, 2).error_code,
            0
        );
        socket
    };
    let mut busy = log_in(secured.cluster.port, "bob");
    let mut never_used = log_in(secured.cluster.port + 1, "bob");
    let mut bystander = log_in(secured.cluster.port, "admin");
    secured.cluster.command("users set bob", "changed").output();
    assert!(busy.is_served());

    secured.cluster.run("users delete bob");
    secured.wait_until_all_brokers_list("users", "bob", 0);
    wait_until("the open connection is closed", || !busy.is_served());
    assert!(!never_used.is_served());
    assert!(bystander.is_served());
}

#[test]
fn a_sasl_session_expires_unless_the_same_user_reauthenticates() {
    let secured =
        SecuredCluster::start(1, "SASL_PLAINTEXT", &["listener.name.plaintext.plain.connections.max.reauth.ms=3000"]);
    let log_in = |socket: &mut Socket, user: &str| {
        socket.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1, 1);
        let message = format!("\0{user}\0{user}-password");
        socket.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 1, 2)
    };
    let [mut same_user, mut idle, mut changed_user] = [(); 3].map(|()| Socket::connect(secured.cluster.port));
    for socket in [&mut same_user, &mut changed_user, &mut idle] {
        assert!((1..=3000).contains(&log_in(socket, "alice").session_lifetime_ms));
    }
    // 58 is SASL_AUTHENTICATION_FAILED.
    assert_eq!(log_in(&mut changed_user, "admin").error_code, 58);
    wait_until("the idle connection's session expires", || !idle.is_served());
    assert_eq!(log_in(&mut same_user, "alice").error_code, 0);
    assert!(same_user.is_served());
}
