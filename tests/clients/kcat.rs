//! Tests with kcat. Debian's build uses a librdkafka that is years older than the one that `tests/cluster` links.

use std::process::Command;

use crate::harness::{Cluster, Process};
use crate::{numbered_lines, sorted_lines};

#[test]
#[ignore = "needs kcat"]
fn kcat_writes_with_every_codec_and_reads_in_a_group_with_a_node_killed() {
    let mut cluster = Cluster::start(3, &["num.partitions=3"]);
    let servers = cluster.bootstrap();
    let kcat = |arguments: &str, input: &str| {
        Process::with_input(Command::new("kcat").args(["-b", &servers]).args(arguments.split(' ')), input).output()
    };
    for (part, codec) in (0..).zip(["none", "gzip", "snappy", "lz4", "zstd"]) {
        kcat(
            &format!("-P -t t -X compression.codec={codec} -X enable.idempotence=true"),
            &numbered_lines(1000 * part..1000 * (part + 1)),
        );
    }
    assert!(kcat("-L", "").contains("3 brokers"));
    cluster.kill_node(1);
    assert!(
        sorted_lines(&kcat("-G readers -X auto.offset.reset=earliest -E -c 5000 t", "")) == numbered_lines(0..5000)
    );
}
