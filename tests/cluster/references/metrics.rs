//! Generates `docs/metrics.md` from a scrape of a running node.

use rdkafka::producer::BaseRecord;
use regex_lite::Regex;

use super::{assert_page_is_current, escape_markdown, inline_code, markdown_table};
use crate::harness::Cluster;
use crate::http::Http;
use crate::librdkafka::{flush_and_list_offsets, idempotent_producer};

#[test]
fn the_manual_has_every_metric_and_the_alerts_use_no_other() {
    // Produce, consume in a group, cause an error and lose a broker, so that every metric has at least one series to
    // take its labels from.
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    let producer = idempotent_producer(&cluster, &[]);
    producer.send(BaseRecord::<(), _, _>::with_opaque_to("t", 0).payload("a")).unwrap();
    flush_and_list_offsets(&producer);
    cluster.run("consume t --group g --from-beginning --until-end");
    cluster.command("topics create t", "").error_line();
    let console = Http::new(cluster.console_url(1));
    drop(cluster.add_node(2, "broker", &["data"]));
    console.wait_for_metric("cluster_problems{kind=\"broker_down\"}", 1.0);
    let scrape = console.get("/metrics").1;

    let family = Regex::new(r"# HELP (\S+) (.*)\n# TYPE \S+ (\S+)\n([^#].*)?").unwrap();
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let rows = family.captures_iter(&scrape).map(|found| {
        let series = found.get(4).unwrap_or_else(|| panic!("{} has no series", &found[1])).as_str();
        let labels = label.captures_iter(series).map(|name| inline_code(&name[1])).filter(|name| name != "`le`");
        [inline_code(&found[1]), found[3].to_owned(), Vec::from_iter(labels).join(", "), escape_markdown(&found[2])]
    });
    let body = markdown_table(["Name", "Type", "Labels", "Meaning"], rows);
    assert_page_is_current(
        "metrics.md",
        "Metrics",
        &format!("[Monitoring](monitoring.md) says how to scrape and combine them.\n\n{body}"),
    );
    for name in Regex::new(r"floodmark_\w+").unwrap().find_iter(include_str!("../../../deploy/alerts.yml")) {
        assert!(body.contains(&inline_code(name.as_str())), "there is no metric {}", name.as_str());
    }
}
