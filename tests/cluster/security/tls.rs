//! Tests of TLS listeners, client certificates and keystores.

use std::fs;

use super::assert_contains;
use crate::harness::{Process, floodmark, free_ports, wait_until};
use crate::secured::{CertificateAuthority, SecuredCluster};

fn serve(authority: &CertificateAuthority, settings: &str) -> Process {
    let file = authority.write_file("node.properties", &format!("node.id=1\n{settings}"));
    Process::start(floodmark().current_dir(&authority.directory).arg("serve").arg(file))
}

#[test]
fn a_client_certificate_determines_the_principal_and_untrusted_clients_are_refused() {
    let secured = SecuredCluster::start(3, "SSL", &[]);
    secured.cluster.create_topic("t", "");
    secured.cluster.run("acls allow User:alice read,write --topic t");
    secured.wait_until_all_brokers_list("acls", "User:alice", 2);
    let large = "x".repeat(100_000);
    secured.as_user("alice", &format!("produce t {large} small")).output();
    assert_eq!(secured.as_user("alice", "consume t --from-beginning --until-end").output(), large + "\nsmall\n");
    assert_contains(&secured.as_user("bob", "produce t x").error_line(), "TopicAuthorizationFailed");

    let alice = secured.client_properties("alice", "");
    let other = CertificateAuthority::new();
    let without_key = String::from_iter(alice.split_inclusive('\n').filter(|line| !line.contains("keystore")));
    for (properties, expected_error) in [
        (without_key, "CertificateRequired"),
        (format!("{alice}ssl.keystore.location={}", other.issue("admin", &[])), "UnknownCA"),
        (format!("{alice}ssl.truststore.location={}", other.truststore_path()), "UnknownIssuer"),
        (String::new(), "expect TLS"),
    ] {
        assert_contains(&secured.command_with(&properties, "topics list").error_line(), expected_error);
    }
    secured.command_with(&format!("{alice}ssl.enabled.protocols=TLSv1.2"), "produce t old").output();
    let by_name = format!("localhost:{}", secured.cluster.port);
    assert_contains(&secured.cluster.command_at(&by_name, "topics list", "").error_line(), "is not for localhost");
}

#[test]
fn certificates_are_reloaded_without_a_restart_and_a_broken_one_is_ignored() {
    let secured = SecuredCluster::start(1, "SASL_SSL", &[]);
    let new_authority = CertificateAuthority::new();
    let trusting_new = format!(
        "{}ssl.truststore.location={}",
        secured.client_properties("alice", "PLAIN"),
        new_authority.truststore_path()
    );
    secured.command_with(&trusting_new, "topics list").error_line();
    secured.authority.write_file("admin.pem", "-----BEGIN CERTIFICATE-----");
    wait_until("the node logs that it keeps the old certificate", || {
        secured.as_user("alice", "topics list").output();
        secured.cluster.log(1).contains("stay as they were")
    });
    secured
        .authority
        .write_file("admin.pem", &fs::read_to_string(new_authority.issue("admin", &["127.0.0.1"])).unwrap());
    wait_until("the new certificate is in use", || secured.command_with(&trusting_new, "topics list").wait().success());
    secured.as_user("alice", "topics list").error_line();
}

#[test]
fn each_listener_has_its_own_settings_and_advertises_its_own_address() {
    let authority = CertificateAuthority::new();
    let other = CertificateAuthority::new();
    let port = free_ports(3);
    let inline = fs::read_to_string(other.issue("node", &["localhost"])).unwrap();
    let (key, chain) = inline.split_at(inline.find("-----BEGIN CERTIFICATE").unwrap());
    let [key, chain] = [key, chain].map(|text| text.trim().replace('\n', " \\\n  "));
    let mut node = serve(
        &authority,
        &format!(
            "listeners=PLAINTEXT://127.0.0.1:{port},SIX://[::1]:{1},NAMED://127.0.0.1:{2}
             advertised.listeners=NAMED://localhost:{2}
             listener.security.protocol.map=SIX:SSL,NAMED:SSL,CONTROLLER:PLAINTEXT\nssl.keystore.location={0}
             listener.name.named.ssl.keystore.key={key}\nlistener.name.named.ssl.keystore.certificate.chain={chain}",
            authority.issue("node", &["::1"]),
            port + 1,
            port + 2
        ),
    );
    node.wait_for_output("is ready");
    for (server, trusted) in [(format!("[::1]:{}", port + 1), &authority), (format!("localhost:{}", port + 2), &other)]
    {
        let file = trusted.write_file(
            "client",
            &format!("security.protocol=SSL\nssl.truststore.location={}", trusted.truststore_path()),
        );
        let run = |arguments: &[&str]| {
            Process::start(floodmark().args(arguments).args(["-b", &server, "--command-config", &file])).output()
        };
        run(&["produce", "t", &server]);
        assert_contains(&run(&["consume", "t", "--from-beginning", "--until-end"]), &server);
    }
    assert!(!node.stderr().contains("WARN"), "{}", node.stderr());
}

#[test]
fn unauthenticated_listeners_that_are_open_to_the_network_cause_one_warning() {
    let authority = CertificateAuthority::new();
    let port = free_ports(2);
    let mut node = serve(&authority, &format!("listeners=PLAINTEXT://:{port},MORE://:{}", port + 1));
    node.wait_for_output("is ready");
    let warnings = Vec::from_iter(node.stderr().lines().filter(|line| line.contains("WARN")).map(str::to_owned));
    assert!(warnings.len() == 1 && warnings[0].ends_with("require no authentication: PLAINTEXT, MORE"), "{warnings:?}");
}

/// `keytool` made the store, with a self-signed certificate for localhost that is valid for a hundred years.
#[test]
fn a_jks_store_gives_a_node_its_key_and_a_client_its_trust_and_wrong_passwords_are_named() {
    let authority = CertificateAuthority::new();
    let port = free_ports(1);
    let store = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/localhost.jks");
    let serve_with = |store_password: &str, key_password: &str| {
        let settings = format!(
            "listeners=SSL://localhost:{port}\nlistener.security.protocol.map=CONTROLLER:SSL\nssl.keystore.type=JKS
             ssl.keystore.location={store}\nssl.keystore.password={store_password}\nssl.key.password={key_password}"
        );
        serve(&authority, &settings)
    };
    assert_contains(&serve_with("wrong", "key-secret").error_line(), "its password is wrong");
    assert_contains(&serve_with("store-secret", "wrong").error_line(), "ssl.key.password, is wrong");
    let mut node = serve_with("store-secret", "key-secret");
    node.wait_for_output("is ready");
    let client = authority.write_file("client", &format!("security.protocol=SSL\nssl.truststore.location={store}"));
    let server = format!("localhost:{port}");
    Process::start(floodmark().args(["produce", "t", "a", "-b", &server, "--command-config", &client])).output();
}

#[test]
fn an_unusable_keystore_stops_the_node_with_its_name_and_the_cause() {
    let authority = CertificateAuthority::new();
    let write = |name: &str, content: &[u8]| {
        fs::write(authority.directory.path().join(name), content).unwrap();
        name.to_owned()
    };
    let [one, other] = ["one", "other"].map(|name| fs::read_to_string(authority.issue(name, &[])).unwrap());
    let split = |text: &str| text.find("-----BEGIN CERTIFICATE").unwrap();
    let mismatched = format!("{}{}", &one[..split(&one)], &other[split(&other)..]);
    for (store, cause) in [
        ("absent.pem".to_owned(), "No such file"),
        (authority.truststore_path(), "it holds no private key"),
        (write("mismatched.pem", mismatched.as_bytes()), "no certificate for its key"),
        (write("noise.p12", b"\x30\x82noise"), "not PEM, JKS or PKCS#12"),
        (write("old.jks", b"\xfe\xed\xfe\xed\0\0\0\x02"), "it needs a password"),
    ] {
        let settings = format!(
            "listeners=SSL://127.0.0.1:0\nlistener.security.protocol.map=CONTROLLER:SSL\nssl.keystore.location={store}"
        );
        let error = serve(&authority, &settings).error_line();
        assert_contains(&error, &store);
        assert_contains(&error, cause);
    }
}
