//! Tests third-party clients, tools and keystores against a secured cluster, and tests the sample in `config/secure`.
//!
//! Each login program gets a list of mechanisms, where `SSL` stands for a client certificate. For each mechanism, it
//! logs in as `alice`, writes 12 records to the topic `<client>-<mechanism>`, reads each record in a group before it
//! writes the next, and prints the topic's name. That takes three seconds while a SASL session lasts two, so the client
//! has to re-authenticate.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports, send_signal, wait_until};
use crate::kafka::java;
use crate::secured::{MECHANISMS, SecuredCluster};
use crate::tour::{go_program, python_script};
use crate::{numbered_lines, tools};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs a login program against a SASL_SSL cluster and an SSL cluster. `program` builds its command from the cluster
/// and the list of mechanisms.
fn assert_logs_in_by_each_mechanism(client: &str, program: impl Fn(&SecuredCluster, &[&str]) -> Command) {
    for (protocol, mechanisms) in [("SASL_SSL", &MECHANISMS[..]), ("SSL", &["SSL"])] {
        let secured = SecuredCluster::start(3, protocol, &["connections.max.reauth.ms=2000"]);
        secured.cluster.run(&format!("acls allow User:alice all --topic {client}- --group {client}- --prefixed"));
        secured.wait_until_all_brokers_list("acls", "User:alice", 2);
        let topics = Vec::from_iter(mechanisms.iter().map(|mechanism| format!("{client}-{mechanism}")));
        assert_eq!(Process::start(&mut program(&secured, mechanisms)).output(), topics.join("\n") + "\n");
        for topic in topics {
            assert_eq!(
                secured.cluster.run(&format!("consume {topic} --from-beginning --until-end")).lines().count(),
                12
            );
        }
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn java_logs_in_by_each_mechanism() {
    assert_logs_in_by_each_mechanism("java", |secured, mechanisms| {
        let handler = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler";
        let file = |mechanism: &&str| {
            let handler_setting = if *mechanism == "OAUTHBEARER" {
                format!("sasl.login.callback.handler.class={handler}")
            } else {
                "".into()
            };
            secured.cluster.write_file(mechanism, &(secured.client_properties("alice", mechanism) + &handler_setting))
        };
        let mut java = java(&format!("{ROOT}/tests/clients/java/Logins.java"), "error");
        java.arg(secured.cluster.bootstrap()).args(mechanisms.iter().map(file));
        java
    });
}

/// Appends the arguments of the Go and Python login programs. `token` is an OAuth token for Go, and the token
/// endpoint's URL for Python.
fn with_login_arguments(mut program: Command, secured: &SecuredCluster, token: String, mechanisms: &[&str]) -> Command {
    program
        .args([
            secured.cluster.bootstrap(),
            secured.authority.truststore_path(),
            secured.issue_client_certificate("alice"),
            token,
        ])
        .args(mechanisms);
    program
}

#[test]
#[ignore = "needs Python"]
fn librdkafka_logs_in_by_each_mechanism() {
    assert_logs_in_by_each_mechanism("librdkafka", |secured, mechanisms| {
        with_login_arguments(python_script("logins"), secured, format!("{}/token", secured.issuer.url), mechanisms)
    });
}

#[test]
#[ignore = "needs Go"]
fn franz_go_logs_in_by_each_mechanism() {
    assert_logs_in_by_each_mechanism("franz-go", |secured, mechanisms| {
        with_login_arguments(go_program("logins"), secured, secured.issuer.token("alice", json!({})), mechanisms)
    });
}

#[test]
#[ignore = "needs Java and Maven"]
fn kafkas_tools_manage_acls_users_and_quotas() {
    let SecuredCluster { cluster, .. } = &SecuredCluster::start(1, "SASL_SSL", &[]);
    let config = cluster.command_config.as_ref().unwrap();
    let run =
        |tool, arguments: &str| tools::run_tool(cluster, tool, &format!("{arguments} --command-config {config}"), "");
    let acls = |arguments| run("AclCommand", arguments);
    let configs = |arguments| run("ConfigCommand", arguments);
    acls("--add --allow-principal User:bob --producer --topic t");
    assert_eq!(cluster.json("acls list --principal User:bob").as_array().unwrap().len(), 3);
    assert!(acls("--list --topic t").contains("principal=User:bob, host=*, operation=WRITE, permissionType=ALLOW"));
    configs("--alter --user bob --add-config SCRAM-SHA-256=[iterations=8192,password=bob-password]");
    configs("--alter --user bob --add-config producer_byte_rate=1000000");
    let described = configs("--describe --user bob");
    assert!(described.contains("producer_byte_rate=1000000") && described.contains("SCRAM-SHA-256=iterations=8192"));

    let admin = fs::read_to_string(config).unwrap();
    let bob = cluster.write_file("bob", &admin.replace("\"admin", "\"bob").replace("=PLAIN", "=SCRAM-SHA-256"));
    let produce = || {
        Process::start(floodmark().args(["produce", "t", "a", "-b", &cluster.bootstrap(), "--command-config", &bob]))
    };
    produce().output();
    acls("--remove --force --topic t");
    produce().error_line();
    configs("--alter --user bob --delete-config SCRAM-SHA-256");
    assert!(!cluster.run("users list").contains("bob"));
}

#[test]
#[ignore = "needs Java and Maven"]
fn kafkas_tool_makes_a_token_that_logs_in_as_its_owner_until_it_is_expired() {
    let secured = SecuredCluster::start(3, "SASL_SSL", &["delegation.token.secret.key=secret"]);
    let cluster = &secured.cluster;
    cluster.run("acls allow User:alice all --topic java- --group java- --prefixed");
    secured.wait_until_all_brokers_list("acls", "User:alice", 2);
    let as_alice = cluster.write_file("alice", &secured.client_properties("alice", "SCRAM-SHA-256"));
    let start_tool = |config: &str, arguments: &str| {
        let flags = ["--bootstrap-server", &cluster.bootstrap(), "--command-config", config];
        Process::start(tools::tool_command("DelegationTokenCommand", arguments).args(flags))
    };
    let created = start_tool(&as_alice, "--create --max-life-time-period -1").output();
    let row = Vec::from_iter(created.lines().rfind(|line| line.contains("User:alice")).unwrap().split_whitespace());
    let [id, hmac, ..] = row[..] else { panic!("{created}") };
    assert!(start_tool(&as_alice, "--describe --owner-principal User:alice").output().contains(id));
    start_tool(&as_alice, &format!("--renew --renew-time-period -1 --hmac {hmac}")).output();

    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    let login = format!("sasl.jaas.config={module} required tokenauth=true username=\"{id}\" password=\"{hmac}\";");
    let with_token = cluster.write_file("token", &(fs::read_to_string(&as_alice).unwrap() + &login));
    let mut program = java(&format!("{ROOT}/tests/clients/java/Logins.java"), "error");
    assert_eq!(Process::start(program.args([&cluster.bootstrap(), &with_token])).output(), "java-SCRAM-SHA-256\n");
    assert!(!start_tool(&with_token, "--create --max-life-time-period -1").wait().success());
    let shown = cluster.run("events") + &cluster.log(1) + &cluster.log(2) + &cluster.log(3);
    assert!(shown.contains(id) && !shown.contains(hmac), "{shown}");

    let can_log_in = || secured.command_with(&fs::read_to_string(&with_token).unwrap(), "topics list").wait().success();
    assert!(can_log_in());
    start_tool(&as_alice, &format!("--expire --expiry-time-period -1 --hmac {hmac}")).output();
    wait_until("the token is refused", || !can_log_in());
}

#[test]
#[ignore = "needs OpenSSL"]
fn client_certificates_that_java_accepts_are_accepted_and_cannot_vouch_for_others() {
    let secured =
        SecuredCluster::start(1, "SSL", &["ssl.principal.mapping.rules=RULE:^CN=(\\p{Alpha}+)(?![a-z]).*$/$1/L"]);
    let directory = secured.authority.directory.path();
    let issue = |name: &str, issuer: &str, constraints: &str| {
        let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -subj /CN={name}");
        let extensions = if constraints.is_empty() { String::new() } else { format!("-extfile {name}.ext") };
        run_shell(directory, &format!(
            "echo basicConstraints={constraints} > {name}.ext &&
             openssl req -new {key} | openssl x509 -req -CA {issuer}.crt -CAkey {issuer}.key {extensions} > {name}.crt &&
             cat {name}.crt {issuer}.chain > {name}.chain && cat {name}.key {name}.chain > {name}.pem"
        ));
        let properties = secured.client_properties("alice", "");
        format!("{properties}ssl.keystore.location={}", directory.join(format!("{name}.pem")).display())
    };
    run_shell(
        directory,
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout root.key -subj /CN=root > root.crt && touch root.chain",
    );
    let both_roots = fs::read_to_string(directory.join("root.crt")).unwrap()
        + &fs::read_to_string(secured.authority.truststore_path()).unwrap();
    let truststore = secured.authority.write_file("both.pem", &both_roots);
    secured
        .cluster
        .run(&format!("configs set --broker 1 listener.name.plaintext.ssl.truststore.location={truststore}"));

    let can_log_in = |properties: &str| secured.command_with(properties, "topics list").wait().success();
    let marked_as_authority = issue("middle", "root", "CA:TRUE");
    wait_until("the new root is trusted", || can_log_in(&marked_as_authority));
    assert!(can_log_in(&issue("versionone", "middle", "")));
    assert!(can_log_in(&issue("ordinary", "middle", "CA:FALSE")));
    assert!(!can_log_in(&issue("forged", "versionone", "")));
    assert!(!can_log_in(&issue("forged", "ordinary", "")));
    assert!(!can_log_in(&issue("forged", "ordinary", "CA:TRUE")));
}

fn run_shell(directory: &Path, line: &str) {
    Process::start(Command::new("sh").current_dir(directory).args(["-c", line])).output();
}

#[test]
#[ignore = "needs Java and OpenSSL"]
fn stores_from_keytool_and_openssl_work() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let run = |arguments: &str| Process::start(floodmark().current_dir(&directory).args(arguments.split_whitespace()));
    let serve = |store: &str| {
        let settings = format!(
            "listeners=SSL://localhost:{port} listener.security.protocol.map=CONTROLLER:SSL ssl.keystore.location={store} \
             ssl.keystore.password=secret ssl.key.password=secret"
        );
        run(&format!("serve --override {}", settings.replace(' ', " --override ")))
    };
    let keytool = "keytool -storepass secret -keypass secret -alias node";
    run_shell(directory.path(), &format!(
        "{keytool} -genkeypair -keyalg RSA -dname CN=localhost -storetype JKS -keystore node.jks &&
         {keytool} -exportcert -keystore node.jks -file node.der && {keytool} -importcert -noprompt -file node.der -keystore trust.p12"
    ));
    let converted = "keytool.p12";
    let convert = "keytool -importkeystore -srckeystore node.jks -srcstorepass secret -deststorepass secret";
    run_shell(directory.path(), &format!("{convert} -destkeystore {converted}"));
    run_shell(
        directory.path(),
        &format!(
            "openssl pkcs12 -in {converted} -passin pass:secret -passout pass:secret -out encrypted.pem &&
         openssl pkcs12 -export -in encrypted.pem -passin pass:secret -passout pass:secret -out openssl.p12"
        ),
    );
    let client = "security.protocol=SSL\nssl.truststore.location=trust.p12\nssl.truststore.password=secret";
    fs::write(directory.path().join("client"), client).unwrap();
    for store in ["node.jks", converted, "encrypted.pem", "openssl.p12"] {
        let mut node = serve(store);
        node.wait_for_output("is ready");
        run(&format!("produce t a -b localhost:{port} --command-config client")).output();
        node.stop();
    }
}

#[test]
#[ignore = "needs OpenSSL"]
fn the_secured_sample_loses_and_repeats_nothing_while_each_node_in_turn_is_killed() {
    let directory = TempDir::new().unwrap();
    let first_port = free_ports(9);
    for name in ["node-1", "node-2", "node-3", "admin", "client"] {
        let mut properties = fs::read_to_string(format!("{ROOT}/config/secure/{name}.properties")).unwrap();
        let ports = [9092, 9192, 9292].into_iter().flat_map(|first| first..first + 3).zip(first_port..);
        for (old, new) in ports {
            properties = properties.replace(&format!(":{old}"), &format!(":{new}"));
        }
        fs::write(directory.path().join(name), properties).unwrap();
    }
    run_shell(directory.path(), &format!("'{ROOT}/config/secure/prepare'"));
    let start = |arguments: &str, input: &str| {
        Process::with_input(floodmark().current_dir(&directory).args(arguments.split(' ')), input)
    };
    let admin = |arguments: &str, input: &str| start(&format!("{arguments} --command-config admin"), input);
    let mut nodes = [1, 2, 3].map(|id| start(&format!("serve node-{id}"), ""));
    for node in &mut nodes {
        node.wait_for_output("is ready");
    }
    let wait_until_healthy = || wait_until("the cluster is healthy", || admin("health", "").wait().success());
    wait_until_healthy();
    admin("users set alice", "PASSWORD").output();
    admin("acls allow User:alice read,write --topic t", "").output();
    admin("topics create t --partitions 3", "").output();
    for server in (first_port..first_port + 3).map(|port| format!("localhost:{port}")) {
        let list = || start(&format!("topics list -b {server} --command-config client"), "");
        wait_until("the broker knows the user, the ACL and the topic", || {
            let mut list = list();
            list.wait().success() && list.stdout() == "t\n"
        });
    }

    const RECORDS_PER_ROUND: u32 = 300_000;
    let segment_sizes = || {
        Vec::from_iter((0..3).map(|index| {
            let segment = format!("floodmark-data/secure/node-1/t-{index}/00000000000000000000.log");
            fs::metadata(directory.path().join(segment)).map_or(0, |file| file.len())
        }))
    };
    for (round, node) in (0..).zip(&mut nodes) {
        let before = segment_sizes();
        let mut producer = start(
            "produce t --command-config client",
            &numbered_lines(round * RECORDS_PER_ROUND..(round + 1) * RECORDS_PER_ROUND),
        );
        wait_until("writing is under way", || segment_sizes() != before);
        send_signal(node.pid(), Signal::KILL);
        producer.output();
        *node = start(&format!("serve node-{}", round + 1), "");
        node.wait_for_output("is ready");
        wait_until_healthy();
    }
    let read = start("consume t --from-beginning --until-end --command-config client", "").output();
    assert!(crate::sorted_lines(&read) == numbered_lines(0..3 * RECORDS_PER_ROUND));
}
