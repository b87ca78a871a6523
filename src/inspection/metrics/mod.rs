//! Builds the response to a Prometheus scrape. A metric with `cluster` in its name describes the whole cluster as this
//! node sees it, and every other metric describes this node.

mod clients;
mod groups;
mod process;
mod queues;
mod telemetry;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use floodmark_metrics::{Exposition, MetricFamily};
use floodmark_replication::StorageReport;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, RELEASE, TopicId};

use crate::{AuthorizedView, DirectoryView, Inspector, NameSearch, ObservedCluster};

/// The bytes that each topic's logs take on this broker.
type LogSizes = Vec<(TopicId, u64)>;

impl AuthorizedView {
    /// All metrics, in Prometheus's text format. A series that names a topic or a group is included only if the caller
    /// may describe it.
    pub async fn metrics(&self) -> Result<String, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let measure = |inspector: &Inspector| {
            let directories = inspector.measure_directories();
            let log_sizes = inspector.broker.get().map(|broker| broker.replicas.bytes_by_topic()).unwrap_or_default();
            (directories, log_sizes)
        };
        let group_lags = async {
            let (ids, _) = self.local_group_ids(NameSearch::default()).await;
            self.with_lag_in_time(self.group_lags(ids).await).await
        };
        let (group_lags, disks, cluster) =
            tokio::join!(biased; group_lags, self.inspector.run_disk_job(measure), self.observe_cluster());
        let storage = self.inspector.storage_report().await;
        let expose = move |view: &Self| {
            let mut out = Exposition::default();
            view.expose_node(&mut out);
            process::expose_process(&mut out, &view.inspector.host);
            expose_health(&mut out, &cluster);
            view.expose_cluster(&mut out, cluster);
            view.expose_replication(&mut out);
            view.expose_disks(&mut out, disks);
            if let Some(report) = &storage {
                expose_storage(&mut out, report);
            }
            view.inspector.request_metrics.expose(&mut out);
            view.expose_traffic(&mut out);
            view.expose_clients(&mut out);
            view.expose_telemetry(&mut out);
            groups::expose_groups(&mut out, &group_lags);
            view.expose_dead_letter_problems(&mut out);
            out.finish()
        };
        Ok(self.run_blocking(expose).await)
    }

    fn expose_node(&self, out: &mut Exposition) {
        let inspector = &self.inspector;
        let control = &self.inspector.control;
        let started_node = inspector.started_node.get();
        let cluster = self.cluster_name().unwrap_or_default();
        let node = started_node.map(|started_node| started_node.id.to_string()).unwrap_or_default();
        out.gauge("floodmark_node_info", "Always 1. The labels say which node this is.")
            .add(&[("cluster_id", &cluster), ("node", &node), ("version", &RELEASE)], 1);
        out.gauge("floodmark_ready", "1 if the readiness probe passes.")
            .add(&[], u8::from(inspector.check_ready().is_ok()));
        out.gauge("floodmark_metadata_version", "How many batches of metadata this node has applied.")
            .add(&[], self.image.version);

        let has_controller = started_node.is_some() && !control.health.view().has_lost_controller;
        let is_controller = has_controller
            && started_node
                .is_some_and(|started_node| started_node.controller_client.controller_id() == Some(started_node.id));
        let status = started_node
            .and_then(|started_node| started_node.controller_client.quorum_status())
            .map(|status| status.borrow().clone());
        out.gauge("floodmark_quorum_has_controller", "1 if this node is in touch with an active controller.")
            .add(&[], u8::from(has_controller));
        out.gauge("floodmark_quorum_is_controller", "1 on the active controller.").add(&[], u8::from(is_controller));
        let mut family = out.gauge("floodmark_quorum_term", "Raft's term, on a node with the controller role.");
        if let Some(status) = &status {
            family.add(&[], status.term);
        }
        let mut family =
            out.gauge("floodmark_quorum_voters", "How many nodes have a vote, on a node with the controller role.");
        if let Some(status) = &status {
            family.add(&[], status.voters.len());
        }
        out.histogram(
            "floodmark_quorum_commit_duration_seconds",
            "The time to commit a batch of metadata, as the controller.",
        )
        .add_histogram(&[], &control.commit_times);
    }

    fn expose_cluster(&self, out: &mut Exposition, ObservedCluster { liveness, .. }: ObservedCluster) {
        let node_id = self.inspector.node_id();
        let mut replica_count = 0;
        let mut leader_count = 0;
        for (_, partition) in self.image.partitions() {
            replica_count += usize::from(node_id.is_some_and(|node_id| partition.replicas.contains(&node_id)));
            leader_count += usize::from(node_id.is_some() && partition.leader == node_id);
        }
        let active = self.image.active_brokers().filter(|broker| liveness.may_be_up(broker.id)).count();
        let inactive = self.image.registered_brokers().count() - active;
        // These counts name no topic, so they cover those that the caller may not describe too.
        let view = Self { liveness: liveness.into(), ..self.clone() };
        let counts = view.count_partitions(self.image.topics().map(|topic| &**topic));
        let mut family = out.gauge("floodmark_cluster_brokers", "The registered brokers.");
        family.add(&[("state", &"active")], active);
        family.add(&[("state", &"inactive")], inactive);
        for (name, help, value) in [
            ("floodmark_cluster_topics", "The cluster's topics.", self.image.topic_count()),
            ("floodmark_cluster_partitions", "The cluster's partitions.", counts.partitions),
            ("floodmark_cluster_offline_partitions", "The partitions with no leader that is up.", counts.offline),
            (
                "floodmark_cluster_under_min_isr_partitions",
                "The partitions that have a leader, and refuse acks=all.",
                counts.under_min_isr,
            ),
            (
                "floodmark_cluster_under_replicated_partitions",
                "The partitions that have a leader, and a replica out of sync.",
                counts.under_replicated,
            ),
            (
                "floodmark_cluster_reassigning_partitions",
                "The partitions that are being reassigned.",
                counts.reassigning,
            ),
            ("floodmark_replicas", "The replicas on this broker.", replica_count),
            ("floodmark_leaders", "The partitions that this broker leads.", leader_count),
        ] {
            out.gauge(name, help).add(&[], value);
        }
        let mut family = out.gauge(
            "floodmark_cluster_internal_partitions_short_of_replicas",
            "The partitions of an internal topic with fewer than three replicas, although there are brokers for more.",
        );
        let wanted = self.image.default_replication_factor();
        let may_describe = |name: &str| self.is_allowed(Operation::Describe, Resource::Topic(name));
        for topic in self.image.internal_topics().filter(|topic| may_describe(&topic.name)) {
            let partitions = self.image.partitions_of(topic.id, 0);
            let short = partitions.filter(|(_, partition)| partition.original_replicas().len() < wanted);
            family.add(&[("topic", &topic.name)], short.count());
        }
        let totals = self.inspector.control.event_observer.totals();
        let mut family = out.counter(
            "floodmark_cluster_elections_total",
            "New partition leaders. An unclean one may lack committed records.",
        );
        family.add(&[("kind", &"clean")], totals.clean_elections);
        family.add(&[("kind", &"unclean")], totals.unclean_elections);
        let mut family =
            out.counter("floodmark_cluster_isr_changes_total", "The replicas that have joined an ISR, or left one.");
        family.add(&[("change", &"joined")], totals.isr_joins);
        family.add(&[("change", &"left")], totals.isr_departures);
    }

    fn expose_replication(&self, out: &mut Exposition) {
        let Some(metrics) = self.inspector.broker.get().map(|broker| broker.replicas.metrics()) else { return };
        let mut count = |name, help, counter: &AtomicU64| out.counter(name, help).add(&[], counter.load(Relaxed));
        count(
            "floodmark_replication_in_bytes_total",
            "The bytes that this broker has fetched from leaders.",
            &metrics.replicated_bytes,
        );
        count(
            "floodmark_log_truncations_total",
            "How often a follower has truncated its log to match its leader's.",
            &metrics.truncations,
        );
        count(
            "floodmark_log_truncated_offsets_total",
            "The offsets that followers have truncated.",
            &metrics.truncated_offsets,
        );
        out.histogram(
            "floodmark_log_sync_duration_seconds",
            "The time to flush one log, or one commit of a write-ahead log, to disk.",
        )
        .add_histogram(&[], &metrics.flush_times);
    }

    /// `disks` is `None` if measuring them timed out.
    fn expose_disks(&self, out: &mut Exposition, disks: Option<(Vec<DirectoryView>, LogSizes)>) {
        out.gauge(
            "floodmark_disks_unresponsive",
            "1 if the disks did not answer in time, so that their figures are missing.",
        )
        .add(&[], u8::from(disks.is_none()));
        let (directories, sizes) = disks.unwrap_or_default();
        let mut gauge = |name, help, value: fn(&DirectoryView) -> Option<u64>| {
            let mut family = out.gauge(name, help);
            for directory in &directories {
                if let Some(value) = value(directory) {
                    family.add(&[("path", &directory.path)], value);
                }
            }
        };
        gauge("floodmark_directory_failed", "1 for a data directory that has failed.", |directory| {
            Some(directory.has_failed.into())
        });
        gauge("floodmark_directory_usable_bytes", "The free space on a data directory's file system.", |directory| {
            Some(directory.space?.0)
        });
        gauge("floodmark_directory_size_bytes", "The size of a data directory's file system.", |directory| {
            Some(directory.space?.1)
        });
        self.add_topic_series(
            out.gauge("floodmark_topic_log_bytes", "The size of a topic's logs on this broker, unless they are empty."),
            sizes,
        );
    }

    fn expose_traffic(&self, out: &mut Exposition) {
        let totals = self.inspector.traffic.totals();
        let family = out.counter("floodmark_topic_in_records_total", "The records that producers have written here.");
        self.add_topic_series(family, totals.iter().map(|(topic, total)| (*topic, total.records_in)));
        let family =
            out.counter("floodmark_topic_in_bytes_total", "The size of the batches that producers have written here.");
        self.add_topic_series(family, totals.iter().map(|(topic, total)| (*topic, total.bytes_in)));
        let family =
            out.counter("floodmark_topic_out_bytes_total", "The size of the batches that consumers have fetched here.");
        self.add_topic_series(family, totals.iter().map(|(topic, total)| (*topic, total.bytes_out)));
    }

    /// Adds a series for each topic that still exists and that the caller may describe.
    fn add_topic_series(&self, mut family: MetricFamily<'_>, values: impl IntoIterator<Item = (TopicId, u64)>) {
        for (id, value) in values {
            if let Some(topic) = self.image.topic(id)
                && self.may_describe_topic(topic)
            {
                family.add(&[("topic", &topic.name)], value);
            }
        }
    }
}

fn expose_health(out: &mut Exposition, cluster: &ObservedCluster) {
    out.gauge("floodmark_cluster_healthy", "1 if this node finds nothing that `floodmark health` would report.")
        .add(&[], u8::from(cluster.problems.is_empty()));
    let mut counts = BTreeMap::<_, usize>::new();
    for problem in &cluster.problems {
        *counts.entry(&problem.kind).or_default() += 1;
    }
    let mut family = out
        .gauge("floodmark_cluster_problems", "The problems that this node finds, by the kinds of `floodmark health`.");
    for (kind, count) in counts {
        family.add(&[("kind", kind)], count);
    }
}

fn expose_storage(out: &mut Exposition, report: &StorageReport) {
    out.gauge("floodmark_log_damaged_replicas", "The replicas on this broker with damage that is not repaired yet.")
        .add(&[], report.damaged.len());
    out.gauge("floodmark_log_kept_aside_bytes", "The size of the log data that this broker has quarantined.")
        .add(&[], report.quarantined_bytes());
    let unflushed_for = report.longest_unflushed.as_ref().map(|&(_, age)| age).unwrap_or_default();
    out.gauge("floodmark_log_unsynced_age_seconds", "The age of the oldest write on this broker that is not flushed.")
        .add(&[], unflushed_for.as_secs_f64());
}
