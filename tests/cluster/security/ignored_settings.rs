//! Tests that a node refuses to start if ignoring one of its settings could lose data or open access.

use tempfile::TempDir;

use super::assert_contains;
use crate::harness::{Process, eventually, floodmark, free_ports, without_version_line};

/// Starts a node with these extra properties and environment variables. Returns its standard error once it has either
/// failed or become ready.
fn startup_output(file: &str, variables: &[(&str, &str)]) -> String {
    let directory = TempDir::new().unwrap();
    let listeners = format!("node.id=1\nhttp.listener=off\nlisteners=MAIN://127.0.0.1:{}\n", free_ports(1));
    std::fs::write(directory.path().join("file"), listeners + file).unwrap();
    let mut command = floodmark();
    let node = Process::start(command.current_dir(&directory).args(["serve", "file"]).envs(variables.iter().copied()));
    let has_started_or_failed =
        |output: &String| output.contains("is ready") || output.starts_with("error: ") && output.ends_with('\n');
    eventually("the node starts or fails", || Some(without_version_line(&node.stderr())).filter(has_started_or_failed))
}

fn assert_start_refused(output: &str, expected_error: &str) {
    assert!(output.starts_with("error: "), "the node started:\n{output}");
    assert_contains(output, expected_error);
}

#[test]
fn oauthbearer_needs_an_issuer_and_an_audience() {
    let oauth = "listener.security.protocol.map=MAIN:SASL_PLAINTEXT\nsasl.enabled.mechanisms=OAUTHBEARER
        sasl.oauthbearer.jwks.endpoint.url=file:keys.json";
    let without_issuer = startup_output(&format!("{oauth}\nsasl.oauthbearer.expected.audience=kafka"), &[]);
    assert_start_refused(&without_issuer, "sasl.oauthbearer.expected.issuer is not set");
    let without_audience = startup_output(&format!("{oauth}\nsasl.oauthbearer.allow.unverified.issuer=true"), &[]);
    assert_start_refused(&without_audience, "sasl.oauthbearer.allow.unverified.audience=true");
}

#[test]
fn an_unknown_setting_that_looks_like_retention_or_security_stops_the_node() {
    for (line, expected_error) in [
        ("remote.log.storage.system.enable=true", "no tiered storage"),
        ("ssl.client.authentication=required", "could lose data or open access"),
        ("sasl.required=true", "could lose data or open access"),
        ("listener.name.main.ssl.client.auht=required", "did you mean ssl.client.auth?"),
        ("listener.name.mian.ssl.client.auth=required", "names no listener"),
        ("listener.security.protocol.map=MAIN:SSL\nssl.trustmanager.algorithm=SPIFFE", "expected one of PKIX"),
        ("authoriser.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer", "authorizer.class.name?"),
        ("log.retention.days=365", "could lose data or open access"),
        ("retention.ms=-1", "a node's default for it is log.retention.ms"),
        ("cleanup.policy=compact", "a node's default for it is log.cleanup.policy"),
        ("logs.dirs=elsewhere", "did you mean log.dirs?"),
        ("replication.factor=3", "could lose data or open access"),
        ("min.isr=2", "could lose data or open access"),
        ("kafka.authorizer.class.name=x", "could lose data or open access"),
        ("log.dirs=data,data/disk-2", "would be taken for a partition"),
        ("min_insync_replicas=3", "did you mean min.insync.replicas?"),
    ] {
        assert_start_refused(&startup_output(line, &[]), expected_error);
    }
}

#[test]
fn kafkas_harmless_security_settings_and_the_variables_of_a_kubernetes_service_still_start_a_node() {
    let file = "remote.log.storage.system.enable=false\nssl.protocol=TLSv1.3\nssl.trustmanager.algorithm=PKIX
        sasl.kerberos.service.name=kafka\nlistener.name.main.ssl.secure.random.implementation=SHA1PRNG
        zookeeper.ssl.client.enable=true\nconfluent.metrics.reporter.ssl.truststore.location=x";
    let service_links = [("KAFKA_SSL_PORT", "tcp://192.0.2.1:9093"), ("KAFKA_SSL_PORT_9093_TCP_PROTO", "tcp")];
    assert_contains(&startup_output(file, &service_links), "is ready");
}
