//! Gathers the facts of the cluster's health from inside a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{are_rates_for_reassignment, is_throttled_for_reassignment};
use floodmark_controller::QuorumReport;
use floodmark_metadata::{BrokerRegistration, BrokerState};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, NodeId};

use super::{BrokerFacts, ClusterFacts, HealthProblem, Liveness, PartitionCounts};
use crate::brokers::{BrokerReport, BrokerReportRequest};
use crate::{AuthorizedView, BrokerView};

/// The cluster as this node has just found it. It covers only the topics that the caller may describe.
pub struct ObservedCluster {
    pub problems: Vec<HealthProblem>,
    pub counts: PartitionCounts,
    pub brokers: Vec<BrokerView>,
    pub quorum: Result<QuorumReport, ApiError>,
    pub liveness: Liveness,
}

impl AuthorizedView {
    /// Returns a view that judges partitions by the brokers that answer, if this node hears no controller.
    pub async fn with_observed_liveness(self) -> Self {
        if self.inspector.control.health.view().hears_controller() {
            return self;
        }
        let reports = self.request_broker_reports(false).await;
        Self { liveness: Arc::new(self.gather_facts(&reports, None).liveness()), ..self }
    }

    /// Asks the controller and every broker, and judges the cluster's health.
    pub async fn observe_cluster(&self) -> ObservedCluster {
        let may_describe_cluster = self.is_allowed(Operation::Describe, Resource::Cluster);
        let (reports, quorum) =
            tokio::join!(biased; self.request_broker_reports(may_describe_cluster), self.inspector.describe_quorum());
        self.run_blocking(move |view| {
            let mut facts = view.gather_facts(&reports, quorum.as_ref().ok());
            if !may_describe_cluster && let Some(voters) = &mut facts.voters {
                voters.clear();
            }
            let liveness = facts.liveness();
            let view = Self { liveness: Arc::new(liveness.clone()), ..view.clone() };
            let mut problems = facts.find_problems(view.visible_topics().flat_map(|topic| view.partition_facts(topic)));
            if !view.inspector.has_caught_up() {
                let message = "This node has not caught up with the cluster's metadata since it started.";
                problems.push(HealthProblem::new("metadata_unknown", view.inspector.node_id(), message.to_owned()));
            }
            ObservedCluster {
                problems,
                counts: view.count_partitions(view.visible_topics().map(|topic| &**topic)),
                brokers: view.broker_views(reports),
                quorum: view.require_permission(Operation::Describe, Resource::Cluster).and(quorum),
                liveness,
            }
        })
        .await
    }

    async fn request_broker_reports(&self, with_storage: bool) -> BTreeMap<NodeId, BrokerReport> {
        let responses = self.inspector.request_from_all(BrokerReportRequest { with_storage }).await;
        responses.into_iter().filter_map(|(id, report)| Some((id, report?))).collect()
    }

    fn gather_facts(&self, reports: &BTreeMap<NodeId, BrokerReport>, quorum: Option<&QuorumReport>) -> ClusterFacts {
        let facts_of = |broker: &BrokerRegistration| match reports.get(&broker.id) {
            _ if broker.state != BrokerState::Active => BrokerFacts::Fenced,
            None if self.inspector.broker.get().is_none() => BrokerFacts::NotAsked,
            None => BrokerFacts::Unreachable,
            Some(report) => BrokerFacts::Answered {
                directories: report.directories.clone().unwrap_or_default(),
                storage_problems: match report.directories {
                    Some(_) => {
                        let dead_letters = self.dead_letter_findings(broker.id, &report.dead_letter_problems);
                        Ok([&report.storage_problems[..], &dead_letters].concat())
                    }
                    None => Err("its disks do not answer".to_owned()),
                },
            },
        };
        let may_be_moving = quorum.is_none() || reports.values().any(|report| report.is_moving_logs);
        ClusterFacts {
            brokers: self.image.registered_brokers().map(|broker| (broker.id, facts_of(broker))).collect(),
            voters: quorum.map(|quorum| quorum.voters.iter().map(|voter| (voter.id, voter.silence)).collect()),
            throttled_topics: if may_be_moving { Vec::new() } else { self.find_throttles_left() },
        }
    }

    fn find_throttles_left(&self) -> Vec<String> {
        let has_marked_rates = are_rates_for_reassignment(&self.image.settings.overrides);
        let throttled = self.image.topics().filter(|topic| {
            is_throttled_for_reassignment(&topic.overrides, has_marked_rates)
                && self.is_allowed(Operation::DescribeConfigs, Resource::Topic(&topic.name))
        });
        let mut names = Vec::from_iter(throttled.map(|topic| topic.name.to_string()));
        if !names.is_empty() && self.image.partitions().any(|(_, partition)| partition.reassignment.is_some()) {
            names.clear();
        }
        names
    }
}
