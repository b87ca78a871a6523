//! Settings as the deployments of Apache Kafka give them: by variables, JAAS files and config providers.

#![allow(clippy::disallowed_methods, reason = "these tests write real files")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use floodmark_config::*;
use tempfile::TempDir;

fn properties(file: &str, variables: &[(&str, &str)]) -> Properties {
    let mut properties = Properties::parse(file.as_bytes(), "file").unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    properties.set_from_environment(variables).unwrap();
    properties
}

fn load(file: &str) -> Result<NodeConfig, String> {
    NodeConfig::new(&properties(file, &[])).map_err(|error| error.0)
}

#[test]
fn a_variable_has_the_escapes_and_continued_lines_of_a_properties_file() {
    let read = |value| properties("", &[("KAFKA_BROKER_RACK", value)]).get("broker.rack").unwrap().to_owned();
    assert_eq!(read("one \\\n   two \\\n   three\n"), "one two three");
    assert_eq!(read(r"a\\b\u00e9"), r"a\bé");
}

#[test]
fn a_setting_that_is_not_in_use_is_not_judged() {
    for file in [
        "sasl.mechanism.inter.broker.protocol=PLAINTEXT",
        "sasl.mechanism.inter.broker.protocol=GSSAPI\nsasl.enabled.mechanisms=NTLM",
        "listeners=PLAINTEXT://:1,OUT://:2\nlistener.security.protocol.map=OUT:SASL_PLAINTEXT,PLAINTEXT:PLAINTEXT
         sasl.enabled.mechanisms=GSSAPI,PLAIN\nlistener.name.out.sasl.enabled.mechanisms=SCRAM-SHA-256",
        "process.roles=broker,controller\nzookeeper.connect=",
    ] {
        assert_eq!(load(file).err(), None, "{file}");
    }
}

#[test]
fn kafkas_own_classes_can_be_named() {
    let file =
        "listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=PLAIN\nsasl.mechanism.inter.broker.protocol=PLAIN
        sasl.jaas.config=PlainLoginModule required username=a password=b user_a=b;
        listener.name.sasl_plaintext.plain.sasl.server.callback.handler.class=\
        org.apache.kafka.common.security.plain.internals.PlainServerCallbackHandler
        group.consumer.assignors=org.apache.kafka.coordinator.group.assignor.RangeAssignor";
    assert_eq!(load(file).err(), None);
    assert!(load(&file.replace("org.apache.kafka.common", "com.example")).err().unwrap().contains("plugins"));
}

#[test]
fn providers_fill_values_in_from_files_and_never_leave_a_reference() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().display();
    std::fs::write(directory.path().join("values"), "rack=east\n").unwrap();
    std::fs::write(directory.path().join("zone"), "1a").unwrap();
    let providers = format!(
        "config.providers=file,dir\nconfig.providers.file.param.allowed.paths={path}
         config.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider
         config.providers.dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider"
    );
    let rack = |value: String| {
        load(&format!("{providers}\nbroker.rack={value}"))
            .map(|config| config.values.explicit("broker.rack").unwrap().to_owned())
    };
    assert_eq!(rack(format!("${{file:{path}/values:rack}}-${{dir:{path}:zone}}")).unwrap(), "east-1a");
    assert!(rack(format!("${{file:{path}/values:absent}}")).unwrap_err().contains("has no key"));
    assert!(rack(format!("${{file:{path}/../values:rack}}")).unwrap_err().contains("allowed.paths"));
}

#[test]
fn a_reference_to_an_undeclared_provider_never_becomes_a_password() {
    let error = load("ssl.key.password=${file:/secrets:key}").err().unwrap();
    assert!(error.contains("not in config.providers"), "{error}");
}

#[test]
fn an_empty_variable_of_bitnamis_empties_its_setting() {
    let properties = properties("", &[("KAFKA_CFG_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM", "")]);
    assert_eq!(properties.get("ssl.endpoint.identification.algorithm"), Some(""));
}

#[test]
fn a_mistake_in_a_jaas_file_is_named_by_its_line_and_not_quoted() {
    let error = JaasFile::parse(b"KafkaServer {\n  Module required\n  user_a=\"hunter2;\n};", "jaas").unwrap_err();
    assert_eq!(error.0, "jaas:3: a quote is not closed");
}
