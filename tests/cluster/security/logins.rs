//! SASL.

use kafka_protocol::messages::*;
use serde_json::json;

use super::assert_contains;
use crate::harness::{Process, eventually, floodmark};
use crate::secured::{MECHANISMS, Secured, TokenIssuer};
use crate::session::Socket;

#[test]
fn each_sasl_mechanism_accepts_only_the_right_password_and_no_secret_is_ever_shown() {
    let secured = Secured::start(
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
    let mut said = String::new();
    for mechanism in MECHANISMS {
        let alice = secured.client("alice", mechanism);
        secured.with(&alice, &format!("produce t {mechanism}")).output();
        let wrong = secured.with(&alice.replace("alice-password", "wrong-password"), "topics list").error_line();
        if mechanism != "OAUTHBEARER" {
            assert_contains(&wrong, "the user name or the password is wrong");
            let swapped = alice.replace("\"alice\"", "\"swapped-password\"");
            assert_eq!(secured.with(&swapped, "topics list").error_line(), wrong, "it tells who exists");
        }
        said += &wrong;
        said += &secured.with(&alice.replace("\";", ";"), "topics list").error_line();
    }
    assert_eq!(secured.cluster.run("consume t --from-beginning --until-end"), MECHANISMS.join("\n") + "\n");
    said += &secured.cluster.run("configs describe --broker 1 --all");
    assert_contains(&said, "sasl.jaas.config");
    said += &(secured.cluster.log(1) + &secured.cluster.process.stderr());
    assert_contains(&said, "the password of User:alice is wrong");
    assert_eq!(Vec::from_iter(said.lines().filter(|line| line.contains("-password") || line.contains("eyJ"))), [""; 0]);
}

#[test]
fn the_first_user_comes_from_the_file_until_the_metadata_has_a_password_for_it() {
    let mut secured = Secured::start(1, "SASL_PLAINTEXT", &[]);
    let (admin, alice) = (secured.client("admin", "SCRAM-SHA-256"), secured.client("alice", "SCRAM-SHA-512"));
    secured.with(&admin, "users list").output();
    secured.cluster.command("users set admin", "new,=é\r\n").output();
    secured.cluster.process.stop();
    let mut node = Process::start(floodmark().arg("serve").arg(secured.cluster.data(1).with_extension("properties")));
    node.until_it_says("is ready");
    secured.with(&admin, "users list").error_line();
    let admin = admin.replace("admin-password", "new,=é");
    secured.with(&alice, "topics list").output();
    let by_plain = secured.client("alice", "PLAIN").replace("alice", "bob");
    secured.cluster.command_config = Some(secured.cluster.file("new.properties", &admin));
    secured.cluster.command("users set bob", "bob-password").output();
    secured.with(&by_plain, "topics list").output();
    secured.cluster.command("users set bob --mechanism SCRAM-SHA-512", "changed").output();
    secured.with(&by_plain, "topics list").error_line();
    secured.with(&admin, "users delete alice").output();
    secured.with(&alice, "topics list").error_line();
}

#[test]
fn a_token_needs_valid_times_audience_issuer_and_signature_and_key_rotation_is_followed() {
    let secured = Secured::start(1, "SASL_PLAINTEXT", &[]);
    let with = |token: &str| {
        let file = secured.authority.file("token", token);
        let properties = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n";
        secured.with(&format!("{properties}sasl.oauthbearer.token.endpoint.url=file:{file}"), "users list")
    };
    let good = secured.issuer.token("admin", json!({}));
    with(&good).output();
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
        assert_contains(&with(&token).error_line(), "invalid_token");
        eventually(reason, || secured.cluster.log(1).contains(reason).then_some(()));
    }
    secured.issuer.rotate();
    eventually("the new key is fetched", || {
        with(&secured.issuer.token("admin", json!({}))).wait().success().then_some(())
    });
    with(&good).error_line();
}

#[test]
fn a_token_for_any_audience_and_from_any_issuer_is_accepted_once_both_checks_are_waived() {
    let waivers = [
        "sasl.oauthbearer.expected.audience=",
        "sasl.oauthbearer.expected.issuer=",
        "sasl.oauthbearer.allow.unverified.audience=true",
        "sasl.oauthbearer.allow.unverified.issuer=true",
    ];
    let secured = Secured::start(1, "SASL_PLAINTEXT", &waivers);
    let file = secured.authority.file("token", &secured.issuer.token("admin", json!({ "aud": "a", "iss": "b" })));
    let properties = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n";
    secured.with(&format!("{properties}sasl.oauthbearer.token.endpoint.url=file:{file}"), "users list").output();
}

#[test]
fn deleting_a_user_closes_its_connections_on_every_broker_and_changing_its_password_does_not() {
    let secured = Secured::start(2, "SASL_PLAINTEXT", &[]);
    secured.cluster.command("users set bob", "bob-password").output();
    secured.until_all_list("users", "bob", 2);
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
    secured.until_all_list("users", "bob", 0);
    eventually("the open connection is closed", || (!busy.is_served()).then_some(()));
    assert!(!never_used.is_served());
    assert!(bystander.is_served());
}

#[test]
fn a_sasl_session_expires_unless_the_same_user_reauthenticates() {
    let secured =
        Secured::start(1, "SASL_PLAINTEXT", &["listener.name.plaintext.plain.connections.max.reauth.ms=3000"]);
    let log_in = |socket: &mut Socket, user: &str| {
        socket.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1, 1);
        let message = format!("\0{user}\0{user}-password");
        socket.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 1, 2)
    };
    let [mut faithful, mut idle, mut fickle] = [(); 3].map(|()| Socket::connect(secured.cluster.port));
    for socket in [&mut faithful, &mut fickle, &mut idle] {
        assert!((1..=3000).contains(&log_in(socket, "alice").session_lifetime_ms));
    }
    assert_eq!(log_in(&mut fickle, "admin").error_code, 58);
    eventually("the login runs out", || (!idle.is_served()).then_some(()));
    assert_eq!(log_in(&mut faithful, "alice").error_code, 0);
    assert!(faithful.is_served());
}
