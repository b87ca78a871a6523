//! Tests that a node's settings take effect as soon as they are changed at run time.

use std::fs;
use std::net::TcpStream;

use crate::harness::{Cluster, Process, eventually, floodmark, free_ports, wait_until};
use crate::secured::{CertificateAuthority, SecuredCluster};
use crate::session::Socket;

/// Runs `floodmark configs set` with one setting, which may contain spaces.
fn set(cluster: &Cluster, target: &str, setting: &str) -> Process {
    let mut command = floodmark();
    command.args(["configs", "set", "-b", &cluster.bootstrap()]).args(target.split(' ')).arg(setting);
    Process::start(command.args(cluster.command_config.iter().flat_map(|file| ["--command-config", file])))
}

#[test]
fn a_limit_on_connections_applies_at_once_and_one_that_would_shut_everyone_out_is_refused() {
    let cluster = Cluster::start(1, &[]);
    let count_accepted = || Vec::from_iter((0..20).filter_map(|_| Socket::connect_if_served(cluster.port))).len();
    assert_eq!(count_accepted(), 20);
    assert!(set(&cluster, "--cluster", "max.connections.per.ip=0").error_line().contains("no client could connect"));
    assert!(set(&cluster, "--cluster", "max.connections=0").error_line().contains("no client could connect"));
    set(&cluster, "--cluster", "max.connections.per.ip=8").output();
    wait_until("the limit applies", || count_accepted() == 8);
    wait_until("the broker's own limit is set", || {
        set(&cluster, "--broker 1", "max.connections.per.ip=12").wait().success()
    });
    wait_until("the broker's own limit wins", || count_accepted() == 12);
}

#[test]
fn the_retention_check_and_the_cleaner_do_not_sit_out_their_old_intervals() {
    let cluster = Cluster::start(1, &["log.retention.check.interval.ms=3600000", "log.cleaner.backoff.ms=3600000"]);
    cluster.create_topic("expiring", "--config retention.ms=1");
    cluster.create_topic("compacted", "--config cleanup.policy=compact --config segment.ms=1");
    cluster.run("produce expiring old");
    for value in ["a", "b", "c"] {
        cluster.run(&format!("produce compacted --key k {value}"));
    }
    let read = |topic| cluster.run(&format!("consume {topic} --from-beginning --until-end"));
    assert_eq!([read("expiring"), read("compacted")], ["old\n", "a\nb\nc\n"]);
    set(&cluster, "--cluster", "log.retention.check.interval.ms=50").output();
    wait_until("the record has expired", || read("expiring").is_empty());
    set(&cluster, "--cluster", "log.cleaner.backoff.ms=50").output();
    wait_until("the first value is compacted away", || !read("compacted").contains('a'));
}

#[test]
fn a_listeners_users_change_at_once_survive_a_restart_and_are_shown_nowhere() {
    let mut secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    let can_log_in = |secured: &SecuredCluster| secured.as_user("carol", "topics list").wait().success();
    assert!(!can_log_in(&secured));
    secured.cluster.run("configs set --loggers 1 root=TRACE kafka.request.logger=TRACE");
    let key = "listener.name.plaintext.plain.sasl.jaas.config";
    let module = "PlainLoginModule required user_admin=admin-password user_carol=carol-password";
    let mut shown = set(&secured.cluster, "--broker 1", &format!("{key}={module}")).error_line();
    shown += &set(&secured.cluster, "--broker 1", &format!("{key}={module};")).output();
    wait_until("the new user can log in", || can_log_in(&secured));

    shown += &secured.cluster.run("configs describe --broker 1");
    shown += &secured.cluster.run("events");
    secured.cluster.process.stop();
    shown += &secured.cluster.log(1);
    shown += &Process::start(floodmark().args(["dump", "metadata"]).arg(secured.cluster.data_directory(1))).output();
    assert!(shown.contains(key) && !shown.contains("carol-password"), "{shown}");
    secured.cluster.restart();
    assert!(can_log_in(&secured));
}

#[test]
fn a_listener_gets_another_key_store_that_nodes_trust_and_then_needs_the_old_one_no_more() {
    let mut secured = SecuredCluster::start(1, "SASL_SSL", &[]);
    let set_store = |secured: &SecuredCluster, listener: &str, store: &str, path: &str| {
        set(&secured.cluster, "--broker 1", &format!("listener.name.{listener}.ssl.{store}.location={path}"))
    };
    assert!(set_store(&secured, "plaintext", "keystore", "absent.pem").error_line().contains("absent.pem"));
    let authority = CertificateAuthority::new();
    let key = authority.issue("admin", &["127.0.0.1"]);
    assert!(set_store(&secured, "plaintext", "keystore", &key).error_line().contains("would not trust"));

    let roots = [&authority, &secured.authority].map(|issuer| fs::read_to_string(issuer.truststore_path()).unwrap());
    let both = authority.write_file("both.pem", &roots.concat());
    let trusting =
        |path: &str| format!("{}ssl.truststore.location={path}", secured.client_properties("admin", "PLAIN"));
    let trusting_new = trusting(&authority.truststore_path());
    secured.cluster.write_file("admin.properties", &trusting(&both));
    secured.command_with(&trusting_new, "topics list").error_line();
    for listener in ["controller", "plaintext"] {
        set_store(&secured, listener, "truststore", &both).output();
        wait_until("the key store is accepted", || set_store(&secured, listener, "keystore", &key).wait().success());
    }
    wait_until("the new certificate is in use", || secured.command_with(&trusting_new, "topics list").wait().success());

    secured.cluster.kill_node(1);
    fs::remove_file(secured.authority.directory.path().join("admin.pem")).unwrap();
    let _node = secured.cluster.restart_node(1);
    secured.command_with(&trusting_new, "topics list").output();
}

#[test]
fn key_stores_that_have_gone_stop_a_node_with_advice_and_can_be_deleted_one_at_a_time() {
    let mut secured = SecuredCluster::start(1, "SASL_SSL", &[]);
    let key = secured.authority.issue("other", &["127.0.0.1"]);
    let settings = ["controller", "plaintext"].map(|name| format!("listener.name.{name}.ssl.keystore.location"));
    let cluster = &mut secured.cluster;
    cluster.run(&format!("configs set --broker 1 {}={key} {}={key}", settings[0], settings[1]));
    let copy = cluster.data_directory(1).join("settings/run-time.properties");
    wait_until("the node has its copy", || copy.exists());
    cluster.kill_node(1);
    fs::remove_file(key).unwrap();
    assert!(cluster.start_node(1).error_line().contains("--without-run-time-settings"));

    let mut node = cluster.start_node_with_flags(1, "--without-run-time-settings");
    node.wait_for_output("is ready");
    for setting in settings {
        cluster.run(&format!("configs delete --broker 1 {setting}"));
    }
    wait_until("the copy is gone", || !copy.exists());
    node.stop();
    cluster.restart_node(1);
}

#[test]
fn a_node_rejoins_with_the_password_that_was_set_at_run_time() {
    let setting = |password: &str| {
        format!(
            "listener.name.controller.plain.sasl.jaas.config=PlainLoginModule required username=node password={password};"
        )
    };
    let protocols = "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT";
    let mut cluster = Cluster::start(3, &[protocols, "sasl.enabled.mechanisms=PLAIN", &setting("old")]);
    let both = setting("old").replace(';', " user_next=new;");
    let only_new = setting("new").replace("=node", "=next");
    for change in [&both, &only_new] {
        for id in 1..=3 {
            set(&cluster, &format!("--broker {id}"), change).output();
        }
    }
    let copy = cluster.data_directory(3).join("settings/run-time.properties");
    wait_until("node 3 has the change", || fs::read_to_string(&copy).is_ok_and(|text| !text.contains("old")));
    cluster.kill_node(3);
    cluster.restart_node(3);
}

#[test]
fn a_setting_that_locks_the_operator_out_can_be_deleted_from_a_node_that_ignores_it() {
    let mut cluster = Cluster::start(1, &[]);
    // The limit may apply before the command has read its response.
    cluster
        .command("configs set --cluster max.connections.per.ip=0 max.connections.per.ip.overrides=127.0.0.2:9", "")
        .wait();
    wait_until("the limit applies", || Socket::connect_if_served(cluster.port).is_none());
    cluster.kill_node(1);
    let mut node = cluster.start_node_with_flags(1, "--without-run-time-settings");
    node.wait_for_output("is ready");
    cluster.run("configs delete --cluster max.connections.per.ip");
    node.stop();
    let _node = cluster.restart_node(1);
    cluster.run("topics list");
}

#[test]
fn a_listener_is_added_and_removed() {
    let cluster =
        Cluster::start(1, &["listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,MORE:PLAINTEXT"]);
    let file = fs::read_to_string(cluster.data_directory(1).with_extension("properties")).unwrap();
    let listeners = file.lines().find(|line| line.starts_with("listeners=")).unwrap();
    let port = free_ports(1);
    let occupant = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    let add = || set(&cluster, "--broker 1", &format!("{listeners},MORE://127.0.0.1:{port}"));
    assert!(add().error_line().contains("Address already in use"));
    drop(occupant);
    add().output();
    let produce = || cluster.command_at(&format!("127.0.0.1:{port}"), "produce t a", "");
    let mut connected = Socket(eventually("the listener is open", || TcpStream::connect(("127.0.0.1", port)).ok()));
    produce().output();
    cluster.run("configs delete --broker 1 listeners");
    wait_until("the listener's connections are closed", || !connected.is_served());
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn a_plugin_is_refused_and_a_key_without_effect_says_so() {
    let cluster = Cluster::start(1, &["num.io.threads=6"]);
    let refusal = set(&cluster, "--broker 1", "principal.builder.class=com.example.Builder").error_line();
    assert!(refusal.contains("InvalidConfig") && refusal.contains("plugins"), "{refusal}");
    cluster.create_topic("t", "");
    for (target, setting) in [("--cluster", "num.network.threads=4"), ("--topic t", "preallocate=true")] {
        let mut command = set(&cluster, target, setting);
        command.output();
        assert!(command.stderr().contains("no effect"), "{}", command.stderr());
    }
    let described = cluster.run("configs describe --broker 1");
    assert!(described.lines().any(|line| line.split_whitespace().take(2).eq(["num.io.threads", "6"])), "{described}");
}

#[test]
fn a_cordoned_broker_gets_no_new_replicas_and_keeps_those_that_it_has() {
    let cluster = Cluster::start(3, &[]);
    cluster.create_topic("old", "--partitions 3");
    set(&cluster, "--broker 2", "cordoned.log.dirs=*").output();
    let mut count = 0;
    wait_until("a topic for every broker is refused", || {
        count += 1;
        !cluster.command(&format!("topics create all-{count} --replication-factor 3"), "").wait().success()
    });
    cluster.create_topic("new", "--partitions 6 --replication-factor 2");
    let is_on_broker_2 = |partition: &serde_json::Value| partition["replicas"].as_array().unwrap().contains(&2.into());
    assert!(!cluster.partitions("new").iter().any(is_on_broker_2));
    cluster.run("balance --yes");
    assert!(!cluster.partitions("new").iter().any(is_on_broker_2));
    cluster.run("produce old a");
    cluster.wait_until_in_sync("old");
}
