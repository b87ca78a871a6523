//! Parsing properties files in the forms that people save them, and the errors for invalid ones.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use floodmark_config::table::*;
use floodmark_config::*;
use floodmark_wire::NodeId;

const PLAIN: &str = "node.id=4\nlisteners=PLAINTEXT://:1234,OUTSIDE://:1235\nlog.dirs=/données\nnum.partitions=6\n";

fn load(content: impl AsRef<[u8]>) -> Result<NodeConfig, String> {
    Properties::parse(content.as_ref(), "file")
        .and_then(|properties| NodeConfig::new(&properties))
        .map_err(|error| error.0)
}

#[test]
fn every_way_of_saving_a_file_reads_the_same() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{PLAIN}").encode_utf16().flat_map(bytes).collect();
    let saved: [Vec<u8>; 12] = [
        PLAIN.into(),
        PLAIN.replace('\n', "\r\n").into(),
        PLAIN.replace('\n', "\r").into(),
        format!("\u{feff}{PLAIN}").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"# Latin-1: donn\xe9es\n", PLAIN.as_bytes()].concat(),
        PLAIN.replace('=', ": ").into(),
        PLAIN.replace('=', " = ").replace('\n', " \t\n\n  ").trim_end().into(),
        PLAIN.replace(',', ", \\ \r\n    ").into(),
        PLAIN.replace('é', "\\u00e9").replace("node.id", "broker.id").replace("log.dirs", "log.dir").into(),
        format!("# num.partitions=9 \\\n! so is this\nnum.partitions=2\n{PLAIN}").into(),
    ];
    for content in saved {
        let config = load(&content).unwrap();
        let ports: Vec<_> = config.listeners.broker.iter().map(|endpoint| endpoint.bind.port).collect();
        let read = (config.node_id, ports, config.log_dirs, config.default_partitions, config.warnings);
        assert_eq!(
            read,
            (Some(NodeId(4)), vec![1234, 1235], vec!["/données".into()], 6, vec![]),
            "{:?}",
            String::from_utf8_lossy(&content)
        );
    }
}

#[test]
fn a_value_that_is_not_utf_8_is_refused_by_its_line() {
    let error = load(b"ssl.key.password=\xc3\xa9\nssl.keystore.password=hunter\xe9").err().unwrap();
    assert!(error.starts_with("file:2: ") && error.contains("UTF-8") && !error.contains("hunter"), "{error}");
}

#[test]
fn a_rendered_file_reads_back() {
    let mut properties = Properties::default();
    properties.set("odd key=:", "C:\\dir é\nnode.id=9", "test");
    let read = Properties::parse(properties.to_file_text().as_bytes(), "file").unwrap();
    assert_eq!((read.get("odd key=:"), read.get("node.id")), (properties.get("odd key=:"), None));
}

#[test]
fn a_misspelt_key_gets_a_suggestion_and_kafka_only_keys_get_one_notice() {
    let config = load(
        "num.partition=3\nauto_create_topics_enable=false\nnum.io.threads=8\nlog.preallocate=true\nssl.protocol=TLS\nwhatever=1",
    )
    .unwrap();
    assert_eq!(config.no_effect_keys, ["num.io.threads", "log.preallocate", "ssl.protocol"]);
    let expected = [
        "file:1: unknown setting \"num.partition\" is ignored; did you mean num.partitions?",
        "file:2: unknown setting \"auto_create_topics_enable\" is ignored; did you mean auto.create.topics.enable?",
        "file:6: unknown setting \"whatever\" is ignored",
    ];
    assert_eq!(config.warnings, expected);
    assert_eq!(
        load("log.dirs=a\nlog.dir=b").unwrap().warnings,
        ["file:2: log.dir=b: ignored, because log.dirs is set"]
    );
}

#[test]
fn each_mistake_gets_one_line_that_names_the_value_and_the_cause() {
    for (content, expected) in [
        ("\nnum.partitions=three", "file:2: num.partitions=three: expected a whole number from 1 to 2147483647"),
        ("auto.create.topics.enable=yes", "expected one of true, false"),
        ("log.dirs=\"/data\"", "quotes would become part of the value"),
        ("log.dirs=/data # here", "a comment must be on a line of its own"),
        ("log.dirs=", "expected one or more directories"),
        ("zookeeper.connect=zk:2181", "does not use ZooKeeper"),
        ("authorizer.class.name=x", "StandardAuthorizer"),
        ("security.inter.broker.protocol=SSL", "no such broker listener"),
        ("node.id=1\nbroker.id=2", "broker.id=2: node.id is 1"),
        ("listeners=localhost:9092", "is not NAME://HOST:PORT"),
        ("listeners=PLAINTEXT://:99999", "not a number from 0 to 65535"),
        ("listeners=SSL://:9093", "listener SSL needs a key and a certificate"),
        ("listeners=A://:1\nlistener.security.protocol.map=A:SASL_SSL", "listener A needs a key"),
        ("listeners=SASL_PLAINTEXT://:1", "listener SASL_PLAINTEXT needs at least one"),
        ("listeners=A://:1,SSL://:2", "it must give the protocol of listener A"),
        ("listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=NTLM", "SCRAM-SHA-256"),
        ("super.users=User:a,User:b", "semicolons separate them"),
        ("principal.builder.class=com.example.Builder", "cannot load Java plugins"),
        ("max.connections.per.ip.overrides=a", "is not HOST:COUNT"),
        ("listeners=PLAINTEXT://0.0.0.0:9092", "clients cannot connect to 0.0.0.0:9092"),
        ("advertised.listeners=OTHER://a:1", "listeners has none named OTHER"),
        ("process.roles=broker", "a broker must be told where its controllers are"),
        ("node.id=1\ncontroller.quorum.voters=a:9093", "is not ID@HOST:PORT"),
        ("node.id=1\ncontroller.quorum.voters=1@a:9093", "a controller needs a listener"),
        ("node.id=2\nprocess.roles=controller\ncontroller.quorum.voters=1@a:9093", "its node.id is not among them"),
    ] {
        let error = load(content).err().unwrap_or_else(|| panic!("{content:?} was accepted"));
        assert!(error.contains(expected) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn a_topic_setting_comes_from_the_topic_then_the_finest_unit_in_the_file() {
    let segment_ms = |content, overrides: &[(&str, &str)]| {
        let overrides = overrides.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        TopicConfig::new(ConfigSources {
            resource: &overrides,
            ..ConfigSources::of_node(&load(content).unwrap().values)
        })
        .segment_ms
    };
    assert_eq!(segment_ms("", &[]), 604_800_000);
    assert_eq!(segment_ms("log.roll.hours=2", &[]), 7_200_000);
    assert_eq!(segment_ms("log.roll.hours=2\nlog.roll.ms=5", &[]), 5);
    assert_eq!(segment_ms("log.roll.ms=5", &[("segment.ms", "7")]), 7);
}

#[test]
fn every_default_passes_its_own_check_and_no_extreme_value_panics() {
    for (name, setting) in node_names() {
        if let Some(default) = setting.default {
            load(format!("{name}={default}")).unwrap();
        }
        for extreme in [i64::MIN, -1, 0, i16::MAX.into(), i32::MAX.into(), i64::MAX] {
            // The value may be accepted or refused. Only a panic fails the test.
            if let Ok(config) = load(format!("{name}={extreme}")) {
                TopicConfig::new(ConfigSources::of_node(&config.values));
            }
        }
    }
}

#[test]
fn variables_are_named_as_in_kafkas_image_and_win_over_the_file() {
    let mut properties = Properties::parse(PLAIN.as_bytes(), "file").unwrap();
    let ignored = properties
        .set_from_environment(
            [
                ("KAFKA_NUM_PARTITIONS", "9"),
                ("KAFKA_LISTENER_NAME_IN__SIDE_SCRAM___SHA___256_SASL_JAAS_CONFIG", "x"),
                ("CLUSTER_ID", "ours"),
                ("KAFKA_HEAP_OPTS", "-Xmx1G"),
                ("KAFKA_PORT", "tcp://192.0.2.1:9092"),
                ("KAFKA_SSL_SERVICE_HOST", "192.0.2.1"),
                ("NUM_PARTITIONS", "7"),
            ]
            .map(|(name, value)| (name.to_owned(), value.to_owned())),
        )
        .unwrap();
    assert_eq!(ignored, ["KAFKA_HEAP_OPTS", "KAFKA_PORT", "KAFKA_SSL_SERVICE_HOST"]);
    let keys = ["num.partitions", "listener.name.in_side.scram-sha-256.sasl.jaas.config", "cluster.id", "node.id"];
    assert_eq!(keys.map(|key| properties.get(key).unwrap()), ["9", "x", "ours", "4"]);
}

#[test]
fn http_is_on_loopback_unless_moved_and_knows_its_names() {
    let http = |lines: &str| load(format!("listeners=PLAINTEXT://:9092\n{lines}")).map(|config| config.http);
    let url = |lines| http(lines).unwrap().map(|http| http.url(&http.bind));
    assert_eq!((url("").unwrap().as_str(), url("http.listener=off")), ("http://127.0.0.1:8092", None));
    for taken in ["listeners=PLAINTEXT://:10093", "listeners=PLAINTEXT://:7000,OTHER://:6000"] {
        assert_eq!(url(taken).unwrap(), "http://127.0.0.1:0", "{taken}");
    }
    assert_eq!(url("http.advertised.url=https://[::1]/").unwrap(), "https://[::1]");
    assert!(
        http("http.advertised.url=http://a.test:80").unwrap().unwrap().allowed_hosts.contains(&"a.test".to_owned())
    );
    for line in [
        "http.listener=8092",
        "http.advertised.url=javascript:alert(1)",
        "http.advertised.url=http://a.test/console",
        "http.allowed.hosts=http://a.test",
        "http.security.listener.name=NONE",
    ] {
        assert!(http(line).err().unwrap().contains(line), "{line}");
    }
}

#[test]
fn no_mistake_around_a_secret_repeats_it() {
    let sasl = "listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=PLAIN\nsasl.jaas.config=";
    for content in [
        format!("{sasl}PlainLoginModule required user_a=\"hunter2;"),
        format!("{sasl}PlainLoginModule required \\\n user_a=\"x\"\n user_b=\"hunter2\";"),
        format!("{sasl}hunter2 required;"),
        "sasl.oauthbearer.jwks.endpoint.url=\"https://a:hunter2@host/keys\"".to_owned(),
        "ssl.keystore.pasword=hunter2\nlistener.name.stray.ssl.key.password=hunter2".to_owned(),
        "ssl.keystore.key=-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----".to_owned(),
    ] {
        let messages = load(&content).map_or_else(|error| error, |config| config.warnings.join("\n"));
        assert!(!messages.is_empty() && !messages.contains("hunter2"), "{content}: {messages}");
    }
}

#[test]
fn a_broker_may_log_in_to_controllers_by_a_mechanism_that_it_does_not_offer() {
    let file = "process.roles=broker\nnode.id=4\ncontroller.quorum.voters=1@127.0.0.1:2\nlisteners=SASL_PLAINTEXT://:1
        listener.security.protocol.map=CONTROLLER:SASL_PLAINTEXT\nsasl.enabled.mechanisms=SCRAM-SHA-512
        sasl.jaas.config=ScramLoginModule required username=a password=b;\nsasl.mechanism.controller.protocol=PLAIN";
    assert_eq!(load(file).err(), None);
    let error = load(format!("{file}\nsasl.mechanism.inter.broker.protocol=PLAIN")).err().unwrap();
    assert!(error.contains("is not in sasl.enabled.mechanisms"), "{error}");
}
