//! Finding the partition that a queue's dead letters go to, and checking that they may.
//!
//! A broker has every permission, so it writes dead letters with those of their **owner**: whoever last changed the
//! group's dead-letter settings. The check is made at each write, because by then the group may read other topics.

use floodmark_config::table::{DEAD_LETTER_TOPIC, DEAD_LETTERS_ENABLE};
use floodmark_config::{DeadLetterSettings, TopicConfig};
use floodmark_security::{Caller, Named, Operation, Permissions, Principal, Resource};
use floodmark_wire::PartitionId;

use super::DeadLetterObstacle::{InvalidSettings, NotAuthorized, TopicCompacted, TopicMissing, TopicNotEnabled};
use super::WriteFailure;
use super::batch::Origin;
use crate::context::ShareContext;

pub struct Target {
    pub partition: PartitionId,
    pub max_batch_bytes: usize,
}

/// The value of `floodmark.dead.letters.owner` that stands for `caller`.
pub fn format_owner(caller: &Caller) -> String {
    format!("{} {}", caller.address, caller.principal.as_str())
}

fn parse_owner(text: &str) -> Option<Caller> {
    let (address, user) = text.split_once(" User:")?;
    Some(Caller { principal: Principal::user(user), address: address.parse().ok()? })
}

/// Creates the topic if it is missing and the cluster allows that. An error says why the dead letters have to wait.
pub async fn find_target(
    context: &ShareContext,
    settings: &DeadLetterSettings,
    origin: &Origin,
) -> Result<Target, WriteFailure> {
    let name = &settings.topic;
    settings.check_topic_name().map_err(|error| (InvalidSettings, error.0))?;
    if *name == *origin.topic {
        return Err((InvalidSettings, "the group reads that topic itself, so they would go round for ever".to_owned()));
    }
    let owner = parse_owner(&settings.owner);
    let owner = owner.ok_or_else(|| {
        (InvalidSettings, format!("nobody is recorded as having set {}", DEAD_LETTER_TOPIC.setting.name))
    })?;
    require_permission(context, &owner, Operation::Write, name).map_err(|reason| (NotAuthorized, reason))?;
    if settings.copies_record {
        require_permission(context, &owner, Operation::Read, &origin.topic)
            .map_err(|reason| (NotAuthorized, reason))?;
    }
    if settings.creates_topic && context.replicas.image().topic_named(name).is_none() {
        let creation = (context.create_topic)(owner, name.clone());
        creation.await.map_err(|error| (TopicMissing, format!("the topic cannot be created: {error}")))?;
    }

    let image = context.replicas.image();
    let topic = image.topic_named(name).ok_or_else(|| (TopicMissing, "the topic does not exist".to_owned()))?;
    let sources = image.setting_sources(&topic.overrides, context.replicas.broker_id(), &context.config.values);
    if !sources.parse::<bool>(&DEAD_LETTERS_ENABLE) {
        return Err((TopicNotEnabled, format!("the topic does not have {}=true", DEAD_LETTERS_ENABLE.setting.name)));
    }
    let config = TopicConfig::new(sources);
    if config.compaction.is_some() {
        let reason = "the topic is compacted, which would keep only the last dead letter of each key";
        return Err((TopicCompacted, reason.to_owned()));
    }
    let partition = PartitionId::new(topic.id, origin.partition % topic.partition_count);
    Ok(Target { partition, max_batch_bytes: config.produce.max_batch_bytes })
}

fn require_permission(context: &ShareContext, owner: &Caller, operation: Operation, topic: &str) -> Result<(), String> {
    let image = context.replicas.image();
    let permissions = Permissions { config: &context.config.access, acls: &image.access.acls, caller: owner };
    let resource = Resource::Topic(topic);
    if permissions.allows(operation, resource) {
        return Ok(());
    }
    Err(format!(
        "{}, who has last changed the group's dead-letter settings, lacks the permission {} on {resource}",
        owner.principal,
        operation.name()
    ))
}
