//! Tests that what starts Apache Kafka starts Floodmark: images' variables, JAAS files and the format step. Also tests
//! `serve --check`.

use std::fs;

use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports};

const CLUSTER_ID: &str = "MkU3OEVBNTcwNTJENDM2Qk";

/// A directory to run a single node in, with a SASL listener for clients at `port`.
struct Deployment {
    directory: TempDir,
    port: u16,
}

impl Deployment {
    fn new() -> Self {
        Self { directory: TempDir::new().unwrap(), port: free_ports(3) }
    }

    /// The settings that every deployment here has.
    fn settings(&self) -> [(&str, String); 8] {
        let [clients, brokers, controllers] = [0, 1, 2].map(|offset| format!("127.0.0.1:{}", self.port + offset));
        [
            ("node.id", "1".into()),
            ("process.roles", "broker,controller".into()),
            ("listeners", format!("CLIENT://{clients},INTERNAL://{brokers},CONTROLLER://{controllers}")),
            ("listener.security.protocol.map", "CLIENT:SASL_PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT".into()),
            ("inter.broker.listener.name", "INTERNAL".into()),
            ("controller.listener.names", "CONTROLLER".into()),
            ("controller.quorum.voters", format!("1@{controllers}")),
            ("log.dirs", "data".into()),
        ]
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.directory.path().join(name), content).unwrap();
    }

    fn write_properties(&self, extra_lines: &str) {
        let lines = self.settings().map(|(key, value)| format!("{key}={value}\n"));
        self.write("server.properties", &(lines.concat() + extra_lines));
    }

    /// Starts a node from variables alone, with the common settings under `prefix`.
    fn serve_from_variables(&self, prefix: &str, variables: &[(&str, &str)]) -> Process {
        let common =
            self.settings().map(|(key, value)| (format!("{prefix}{}", key.replace('.', "_").to_uppercase()), value));
        let mut command = floodmark();
        command.current_dir(&self.directory).arg("serve").envs(common).envs(variables.iter().copied());
        let mut node = Process::start(&mut command);
        node.wait_for_output("is ready");
        node
    }

    fn start(&self, arguments: &str) -> Process {
        Process::start(floodmark().current_dir(&self.directory).args(arguments.split(' ')))
    }

    fn can_log_in(&self, mechanism: &str, user: &str, password: &str) -> bool {
        let module = if mechanism == "PLAIN" { "PlainLoginModule" } else { "ScramLoginModule" };
        let login = format!("sasl.jaas.config={module} required username=\"{user}\" password=\"{password}\";");
        self.write("client", &format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism={mechanism}\n{login}"));
        self.start(&format!("topics list -b 127.0.0.1:{} --command-config client", self.port)).wait().success()
    }
}

#[test]
fn a_login_module_in_a_variable_may_go_over_several_lines() {
    let deployment = Deployment::new();
    let module = "org.apache.kafka.common.security.plain.PlainLoginModule required \\\n  user_ann=\"secret\" \\\n  user_bob=\"other\";\n";
    let variables =
        [("KAFKA_SASL_ENABLED_MECHANISMS", "PLAIN"), ("KAFKA_LISTENER_NAME_CLIENT_PLAIN_SASL_JAAS_CONFIG", module)];
    let _node = deployment.serve_from_variables("KAFKA_", &variables);
    assert!(deployment.can_log_in("PLAIN", "bob", "other"));
    assert!(!deployment.can_log_in("PLAIN", "bob", "secret"));
}

#[test]
fn users_come_from_the_listeners_section_of_the_jaas_file_in_kafka_opts() {
    let deployment = Deployment::new();
    let section = |name, user| {
        format!(
            "{name} {{\n  org.apache.kafka.common.security.plain.PlainLoginModule required\n  user_{user}=\"secret\";\n}};\n"
        )
    };
    deployment.write("jaas.conf", &(section("KafkaServer", "bob") + &section("client.KafkaServer", "ann")));
    let options = "-Xmx1G -Djava.security.auth.login.config=jaas.conf";
    let _node = deployment
        .serve_from_variables("KAFKA_", &[("KAFKA_SASL_ENABLED_MECHANISMS", "PLAIN"), ("KAFKA_OPTS", options)]);
    assert!(deployment.can_log_in("PLAIN", "ann", "secret"));
    assert!(!deployment.can_log_in("PLAIN", "bob", "secret"));
}

#[test]
fn bitnamis_variables_give_the_settings_and_the_users_and_its_public_default_user_does_not_exist() {
    let deployment = Deployment::new();
    deployment.write("passwords", "secret,other\n");
    let variables = [
        ("KAFKA_KRAFT_CLUSTER_ID", CLUSTER_ID),
        ("KAFKA_CLIENT_USERS", "ann,bob"),
        ("KAFKA_CLIENT_PASSWORDS_FILE", "passwords"),
    ];
    let mut node = deployment.serve_from_variables("KAFKA_CFG_", &variables);
    node.wait_for_output(CLUSTER_ID);
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        assert!(deployment.can_log_in(mechanism, "bob", "other"), "{mechanism}");
        assert!(!deployment.can_log_in(mechanism, "bob", "secret"), "{mechanism}");
        assert!(!deployment.can_log_in(mechanism, "user", "bitnami"), "{mechanism}");
    }
}

#[test]
fn a_format_step_gives_the_cluster_its_id_and_its_first_users_and_can_be_repeated() {
    let deployment = Deployment::new();
    deployment.write_properties("sasl.enabled.mechanisms=SCRAM-SHA-256");
    let id = deployment.start("random-uuid").output().trim().to_owned();
    let format = |id: &str, flags: &str| {
        let user = "SCRAM-SHA-256=[name=ann,password=secret]";
        deployment.start(&format!("format -t {id} -c server.properties --add-scram {user}{flags}"))
    };
    let serve = || {
        let mut node = deployment.start("serve server.properties");
        node.wait_for_output(&format!("of cluster {id} is ready"));
        node
    };
    let three_voters =
        " --initial-controllers 1@a:1:AAAAAAAAAAAAAAAAAAAAAQ,2@b:1:AAAAAAAAAAAAAAAAAAAAAg,3@c:1:AAAAAAAAAAAAAAAAAAAAAw";
    assert!(format(&id, three_voters).error_line().contains("would form a quorum of 1"));
    format(&id, " --standalone").output();
    let mut node = serve();
    assert!(deployment.can_log_in("SCRAM-SHA-256", "ann", "secret"));
    deployment.start(&format!("users delete ann -b 127.0.0.1:{}", deployment.port + 1)).output();
    node.stop();

    assert!(format(&id, "").error_line().contains("give --ignore-formatted"));
    assert!(format(CLUSTER_ID, " --ignore-formatted").error_line().contains("belongs to cluster"));
    format(&id, " --ignore-formatted").output();
    let _node = serve();
    assert!(!deployment.can_log_in("SCRAM-SHA-256", "ann", "secret"));
}

#[test]
fn a_check_lists_every_problem_at_once_and_starts_nothing() {
    let deployment = Deployment::new();
    let check = |extra_lines: &str| {
        deployment.write_properties(&format!("sasl.enabled.mechanisms=SCRAM-SHA-256\n{extra_lines}"));
        let mut check = deployment.start("serve --check server.properties");
        (check.wait().code(), check.stdout())
    };
    let (code, report) =
        check("num.partitions=many\nlog.retention.days=7\nnum.partitons=1\nlog.cleanup.policy=keep\nnum.io.threads=6");
    assert_eq!(code, Some(3));
    for expected in [
        "properties:10: num.partitions=many",
        "properties:11: ",
        "properties:12: unknown",
        "properties:13: ",
        "num.io.threads",
        "Errors: 3.",
    ] {
        assert!(report.contains(expected), "{expected:?} is not in:\n{report}");
    }
    let (code, report) = check(
        "listener.security.protocol.map=CLIENT:SSL,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT\nssl.keystore.location=absent.p12",
    );
    assert!(code == Some(3) && report.contains("absent.p12"), "{report}");
    assert!(check("log.dirs=server.properties/data").1.contains("server.properties is a file"));
    assert_eq!(check(""), (Some(0), "A node can start with these settings.\n".to_owned()));
    assert!(!deployment.directory.path().join("data").exists());
}
