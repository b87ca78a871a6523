//! Tests of the commands that reassign replicas: `balance`, `drain`, `reassign` and `topics alter
//! --replication-factor`.

use serde_json::{Value, json};

use crate::harness::{Cluster, wait_until};

fn hundred_byte_lines(count: usize) -> String {
    (0..count).map(|number| format!("{number:0100}\n")).collect()
}

/// The replica list of each partition of the topic `t`.
fn replicas(cluster: &Cluster) -> Vec<Value> {
    cluster.partitions("t").iter().map(|partition| partition["replicas"].clone()).collect()
}

/// How many partitions of the topic `t` have a replica on broker `id`.
fn replica_count_on(cluster: &Cluster, id: u16) -> usize {
    replicas(cluster).iter().filter(|replicas| replicas.as_array().unwrap().contains(&id.into())).count()
}

#[test]
fn a_fourth_broker_is_given_its_share_and_drained_again_and_a_dead_one_is_drained_too() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--partitions 8");
    cluster.command("produce t --partitioner round-robin", &hundred_byte_lines(4000)).output();
    assert!(cluster.command("drain 3 --yes", "").error_line().contains("only 2 live brokers"));
    assert!(cluster.command("drain 9 --yes", "").error_line().contains("there is no broker 9"));
    let _fourth = cluster.add_node(4, "broker", &["a"]);
    wait_until("the fourth broker is known", || cluster.run("balance --dry-run").contains("6 new replicas"));
    assert!(cluster.command("balance", "").error_line().contains("--yes") && replica_count_on(&cluster, 4) == 0);

    let mut balance = cluster.command("balance --yes --throttle 150KB", "");
    assert!(balance.output().contains("Every move has finished.") && balance.stderr().contains("KB copied"));
    wait_until("the new replica counts are visible", || {
        [1, 2, 3, 4].map(|id| replica_count_on(&cluster, id)) == [6; 4]
    });
    assert_eq!(
        (&cluster.json("balance --dry-run")["moves"], cluster.json("configs describe --cluster")),
        (&json!([]), json!([]))
    );
    assert!(cluster.run("health").starts_with("Healthy: 4 brokers"));

    cluster.kill_node(3);
    wait_until("the node is known to be down", || cluster.command("balance --dry-run", "").wait().code() == Some(1));
    assert!(cluster.run("drain 3 --yes").contains("It is still a voter"));
    assert_eq!(cluster.json("topics alter t --replication-factor 2 --yes")["bytes_to_copy"], 0);
    assert!(cluster.run("drain 4 --yes").contains("It can be stopped"));
    wait_until("the new replica counts are visible", || {
        [1, 2, 3, 4].map(|id| replica_count_on(&cluster, id)) == [8, 8, 0, 0]
    });
    assert_eq!(cluster.run("consume t --until-end").len(), hundred_byte_lines(4000).len());
}

#[test]
fn a_plan_is_generated_started_cancelled_and_executed_into_the_log_directory_that_it_names() {
    let cluster = Cluster::start(3, &[]);
    let _fourth = cluster.add_node(4, "broker", &["a", "b"]);
    cluster.create_topic("t", "--replica-assignment 1:2");
    cluster.command("produce t --batch-size 1000", &hundred_byte_lines(4000)).output();
    let topics = cluster.write_file("topics.json", r#"{"version":1,"topics":[{"topic":"t"}]}"#);
    let generated = cluster.run(&format!("reassign generate --topics-to-move-json-file {topics} --broker-list 2,4"));
    assert_eq!(generated.trim(), r#"{"version":1,"partitions":[{"topic":"t","partition":0,"replicas":[4,2]}]}"#);
    let plan = cluster.write_file("plan.json", &generated);

    cluster.run(&format!("reassign execute {plan} --throttle 1KB --no-wait --yes"));
    let listed = cluster.json("reassign list")[0].clone();
    assert_eq!([&listed["from"], &listed["to"]], [&json!([2, 1]), &json!([4, 2])]);
    assert_eq!(cluster.json(&format!("reassign execute {plan} --dry-run"))["bytes_to_copy"], listed["bytes"]);
    assert_eq!(cluster.command(&format!("reassign verify {plan}"), "").wait().code(), Some(3));
    assert_eq!(
        (&cluster.json("reassign cancel --yes")["cancelled"], replicas(&cluster)),
        (&json!(1), vec![json!([1, 2])])
    );

    for name in ["b", "a"] {
        let directory = cluster.data_directory(4).join(name);
        let plan =
            json!({"partitions": [{"topic": "t", "partition": 0, "replicas": [4, 2], "log_dirs": [directory, "any"]}]});
        let plan = cluster.write_file("plan.json", &plan.to_string());
        cluster.run(&format!("reassign execute {plan} --yes"));
        assert!(cluster.run(&format!("reassign verify {plan}")).contains("complete") && directory.join("t-0").is_dir());
    }
    assert!(cluster.run("consume t --until-end") == hundred_byte_lines(4000));

    let directories = json!([cluster.data_directory(4).join("b"), "any"]);
    let plan = json!({"partitions": [{"topic": "t", "partition": 0, "replicas": [4, 2], "log_dirs": directories}]});
    let plan = cluster.write_file("plan.json", &plan.to_string());
    cluster.run(&format!("reassign execute {plan} --throttle 1KB --no-wait --yes"));
    assert_eq!(cluster.json("reassign list")[0]["directories"], json!([[4, directories[0]]]));
    assert_eq!(cluster.json("reassign cancel --yes")["cancelled"], 1);
    assert!(cluster.run("health").starts_with("Healthy") && cluster.data_directory(4).join("a/t-0").is_dir());
}

#[test]
fn an_operators_own_throttle_is_neither_replaced_nor_lifted() {
    let cluster = Cluster::start(3, &[]);
    let throttled_replicas =
        "--config leader.replication.throttled.replicas=* --config follower.replication.throttled.replicas=*";
    cluster.create_topic("t", &format!("--replication-factor 1 {throttled_replicas}"));
    cluster.run(
        "configs set --cluster leader.replication.throttled.rate=7000000 follower.replication.throttled.rate=7000000 \
         replica.alter.log.dirs.io.max.bytes.per.second=7000000",
    );
    let mut refused = cluster.command("topics alter t --replication-factor 2 --throttle 1MB --yes", "");
    assert!(refused.error_line().contains("would replace"));
    cluster.run("topics alter t --replication-factor 2 --yes");
    assert_eq!(cluster.json("configs describe --cluster")[0]["value"], "7000000");
    assert!(cluster.run("configs describe --topic t").contains("throttled.replicas"));
}

#[test]
fn a_mistake_in_a_plan_is_reported_and_nothing_is_reassigned() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    for (entry, expected_error) in [
        (r#""partition":0,"replicas":[1,1]"#, "each named once"),
        (r#""partition":0,"replicas":[7]"#, "there is no broker 7"),
        (r#""partition":3,"replicas":[1]"#, "there is no partition 3 of a topic \"t\""),
        (r#""partition":0,"replica":[1]"#, "unknown field `replica`"),
        (r#""partition":0,"replicas":[1],"log_dirs":[]"#, "1 replicas and 0 log_dirs"),
        (r#""partition":0,"replicas":[1],"log_dirs":["/absent"]"#, "has no directory \"/absent\""),
    ] {
        let plan = cluster.write_file("plan.json", &format!(r#"{{"partitions":[{{"topic":"t",{entry}}}]}}"#));
        let refusal = cluster.command(&format!("reassign execute {plan} --yes"), "").error_line();
        assert!(refusal.contains(expected_error), "{refusal}");
    }
    assert!(
        cluster
            .command("topics alter t --partitions 2 --dry-run", "")
            .error_line()
            .contains("only to --replication-factor")
    );
}
