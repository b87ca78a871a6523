//! StreamsGroupHeartbeat, the one request with which a member joins, stays in and leaves a streams group.

use std::sync::Arc;

use floodmark_config::table::{STREAMS_ASSIGNMENT_INTERVAL_MS, STREAMS_INITIAL_REBALANCE_DELAY_MS};
use floodmark_config::{StandbySettings, StreamsGroupSettings};
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::Instant;

use super::assignor::{AssignorMember, AssignorTask, assign};
use super::member::{StreamsAssignmentInputs, StreamsMember, StreamsMemberMetadata};
use super::sizing::TopologySizes;
use super::{AssignmentDelay, GroupTopology, SourceTopics, StreamsGroup, TaskCopy, TaskId, TaskRole, Topology};
use crate::reconciler::MemberMetadata;
use crate::runtime::StepContext;
use crate::{
    EndpointPartitions, JOIN_EPOCH, Rebalance, RebalanceReason, StreamsHeartbeat, StreamsHeartbeatResult,
    StreamsStatus, StreamsStatusCode,
};

impl StreamsGroup {
    /// Updates the member's metadata and the group's targets, moves the member towards its target, and renews its
    /// session.
    pub fn heartbeat(
        &mut self,
        request: StreamsHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<StreamsHeartbeatResult, ApiError> {
        let id = &request.identity.member_id;
        let owned = request.owned_tasks.as_ref();
        let settings = self.settings(step.image);
        let is_new_group = self.topology.is_none();
        let is_joining = request.member_epoch == JOIN_EPOCH;
        if is_joining && self.reconciler.is_empty() {
            self.start_run(step.now, &settings);
        }
        let old = match request.member_epoch {
            JOIN_EPOCH => self.reconciler.admit_member(&request.identity, self.config.streams.max_size, false)?,
            ..JOIN_EPOCH => return self.leave(&request, step),
            epoch => Some(self.reconciler.validate_member_epoch(&request.identity, epoch, owned)?.clone()),
        };
        if let Some(topology) = &request.topology {
            self.accept_topology(topology)?;
        }
        let sizes = self.sizes(step.image);
        check_owned_tasks(&request, old.as_ref(), &sizes)?;

        let is_new_member = old.is_none();
        let old = old.unwrap_or_default();
        let metadata = if is_joining { StreamsMemberMetadata::default() } else { old.metadata.clone() };
        let metadata = metadata.updated_by(&request);
        let reason = if is_new_member {
            Some(RebalanceReason::MemberJoined)
        } else {
            old.metadata.needs_rebalance_for(&metadata).then_some(RebalanceReason::MemberChanged)
        };
        let rebalance = reason.map(|reason| Rebalance::caused_by(metadata.at_fault(id), reason, step.wall_clock_ms));
        self.reconciler.set_member(id, Some(StreamsMember { metadata: metadata.clone(), ..old.clone() }));
        self.maybe_bump_group_epoch(rebalance, &sizes, &settings.standbys, step);
        let delay = self.update_target_assignment(&sizes, &settings.standbys, step);
        let session_timeout = settings.timers.session_timeout;
        let current = self.reconciler.advance_member(id, request.member_epoch, owned, step.now, session_timeout);

        let has_new_tasks = current.assigned != old.current.assigned;
        let changes_endpoints =
            metadata.endpoint != old.metadata.endpoint || (has_new_tasks && metadata.endpoint.is_some());
        if changes_endpoints && !is_new_group {
            self.bump_endpoint_epoch();
        }
        if request.requests_shutdown {
            self.shutdown_requester.get_or_insert_with(|| id.clone());
        }
        // A member that owns something other than its assignment may have missed the response that had it.
        let sends_assignment = is_joining || has_new_tasks || owned.is_some_and(|owned| *owned != current.assigned);
        let sends_endpoints = changes_endpoints || request.endpoint_epoch != self.endpoint_epoch;
        Ok(StreamsHeartbeatResult {
            member_epoch: current.epoch,
            heartbeat_interval: settings.timers.heartbeat_interval,
            task_offset_interval: settings.task_offset_interval,
            acceptable_recovery_lag: Some(settings.acceptable_recovery_lag),
            statuses: self.statuses(&metadata, delay, &sizes, &settings.standbys),
            assignment: sends_assignment.then_some(current.assigned),
            endpoint_epoch: self.endpoint_epoch,
            endpoints: sends_endpoints.then(|| self.endpoints(step.image)),
            missing_topics: sizes.missing_topics.clone(),
        })
    }

    /// Prepares an empty group for its first member.
    fn start_run(&mut self, now: Instant, settings: &StreamsGroupSettings) {
        self.shutdown_requester = None;
        let setting = STREAMS_INITIAL_REBALANCE_DELAY_MS.setting.name;
        self.assignment_delay = Some(AssignmentDelay { until: now + settings.initial_rebalance_delay, setting });
    }

    /// Takes the first member's topology. A later member must have the same one, unless its own is older.
    ///
    /// A member is authorized for the topics of its own topology, so an older one must have all of the group's topics.
    fn accept_topology(&mut self, topology: &Arc<Topology>) -> Result<(), ApiError> {
        let is_older_than =
            |other: &Topology| topology.epoch < other.epoch && topology.topic_names().is_superset(&other.topic_names());
        match &self.topology {
            None => self.set_topology(Some(topology.clone())),
            Some(GroupTopology { definition, .. }) if topology == definition || is_older_than(definition) => {}
            Some(_) => {
                let problem = "The group has another topology, and a topology cannot be updated. Stop the application, \
                               and change its application.id, or delete its group and with it the offsets.";
                return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
            }
        }
        Ok(())
    }

    /// Bumps the group epoch if the caller has a `rebalance` to begin, or if the topics or the settings have changed.
    fn maybe_bump_group_epoch(
        &mut self,
        rebalance: Option<Rebalance>,
        sizes: &TopologySizes,
        standbys: &StandbySettings,
        step: &StepContext<'_>,
    ) {
        let inputs = StreamsAssignmentInputs {
            topics_fingerprint: sizes.topics_fingerprint,
            ready_topology_epoch: sizes.problem.is_none().then(|| self.topology().epoch),
            standbys: standbys.clone(),
        };
        let before = &self.reconciler.epochs().inputs;
        let reason = if inputs.standbys != before.standbys {
            Some(RebalanceReason::SettingsChanged)
        } else {
            (inputs != *before).then_some(RebalanceReason::TopicsChanged)
        };
        if let Some(rebalance) = rebalance.or(reason.map(|reason| Rebalance::new(reason, step.wall_clock_ms))) {
            self.reconciler.bump_group_epoch(rebalance, inputs);
        }
    }

    /// Runs the assignor if the targets are older than the group epoch. Returns the delay that prevents that, if any.
    fn update_target_assignment(
        &mut self,
        sizes: &TopologySizes,
        standbys: &StandbySettings,
        step: &StepContext<'_>,
    ) -> Option<AssignmentDelay> {
        if !self.reconciler.needs_assignment() {
            return None;
        }
        if let Some(delay) = self.assignment_delay.filter(|delay| step.now < delay.until) {
            return Some(delay);
        }
        let topology = self.topology();
        let mut tasks = Vec::new();
        for (id, &count) in &sizes.task_counts {
            let has_state = topology.subtopologies.get(id).is_some_and(|it| !it.changelogs.is_empty());
            let task = |partition| AssignorTask { id: TaskId { subtopology: id.clone(), partition }, has_state };
            tasks.extend((0..count).map(task));
        }
        let members = self.reconciler.members();
        let inputs = members.values().map(|it| AssignorMember { metadata: &it.metadata, previous_target: &it.target });
        let targets = assign(&tasks, &Vec::from_iter(inputs), standbys);
        self.reconciler.set_targets(members.keys().cloned().zip(targets).collect());
        let setting = STREAMS_ASSIGNMENT_INTERVAL_MS.setting.name;
        self.assignment_delay = Some(AssignmentDelay { until: step.now + self.assignment_interval(step), setting });
        None
    }

    fn statuses(
        &self,
        member: &StreamsMemberMetadata,
        delay: Option<AssignmentDelay>,
        sizes: &TopologySizes,
        standbys: &StandbySettings,
    ) -> Vec<StreamsStatus> {
        let mut statuses = Vec::new();
        let topology_epoch = self.topology().epoch;
        if member.topology_epoch < topology_epoch {
            let own_epoch = member.topology_epoch;
            let detail = format!("The member's topology has epoch {own_epoch}, and the group's has {topology_epoch}.");
            statuses.push(StreamsStatus { code: StreamsStatusCode::StaleTopology, detail });
        }
        if let Some(AssignmentDelay { setting, .. }) = delay {
            let detail = format!("The assignment waits for {setting} to pass.");
            statuses.push(StreamsStatus { code: StreamsStatusCode::AssignmentDelayed, detail });
        }
        statuses.extend(sizes.problem.clone());
        if let Some(requester) = &self.shutdown_requester {
            let detail = format!("Member {requester:.300} has asked the whole application to shut down.");
            statuses.push(StreamsStatus { code: StreamsStatusCode::ShutdownApplication, detail });
        }
        let missing_tags = standbys.tag_keys.iter().filter(|key| !member.tags.contains_key(*key));
        let missing_tags = Vec::from_iter(missing_tags.map(|key| format!("client.tag.{key:.255}")));
        if !missing_tags.is_empty() {
            let detail = format!("Standby replicas are spread by tags that are not set: {}", missing_tags.join(", "));
            statuses.push(StreamsStatus { code: StreamsStatusCode::MissingClientTags, detail });
        }
        statuses
    }

    fn endpoints(&self, image: &MetadataImage) -> Vec<EndpointPartitions> {
        let topology = self.topology();
        let sources = SourceTopics::new(&topology, image);
        let of_member = |member: &StreamsMember| {
            Some(EndpointPartitions {
                endpoint: member.metadata.endpoint.clone()?,
                active: sources.partitions_by_name(&member.current.assigned, TaskRole::Active),
                standby: sources.partitions_by_name(&member.current.assigned, TaskRole::Standby),
            })
        };
        self.reconciler.members().values().filter_map(of_member).collect()
    }

    /// Removes a member. A static member that will be back keeps its tasks instead, until its session expires.
    fn leave(
        &mut self,
        request: &StreamsHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<StreamsHeartbeatResult, ApiError> {
        let endpoint_count = self.endpoint_count();
        let rebalance = self.reconciler.leave(&request.identity, request.member_epoch, step)?;
        self.rebalance_after_departures(rebalance, endpoint_count);
        if request.requests_shutdown {
            self.shutdown_requester.get_or_insert_with(|| request.identity.member_id.clone());
        }
        Ok(StreamsHeartbeatResult { member_epoch: request.member_epoch, ..StreamsHeartbeatResult::default() })
    }
}

/// Refuses tasks that the topology does not have. A member may still report a task that it was given before a topic
/// was replaced by a smaller one, since it could otherwise never be told to give that up.
fn check_owned_tasks(
    request: &StreamsHeartbeat,
    member: Option<&StreamsMember>,
    sizes: &TopologySizes,
) -> Result<(), ApiError> {
    let is_unknown = |copy: &&TaskCopy| !sizes.has_task(&copy.task) && !member.is_some_and(|member| member.holds(copy));
    match request.owned_tasks.iter().flatten().find(is_unknown) {
        Some(TaskCopy { task, .. }) if sizes.problem.is_none() => {
            let problem = format!("The topology has no task {}_{}.", task.subtopology, task.partition);
            Err(ApiError::new(ErrorCode::InvalidRequest, problem))
        }
        _ => Ok(()),
    }
}
