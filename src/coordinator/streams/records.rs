//! The values of a streams group's records, in Kafka's formats. Beside the [`Reconciler`]'s records, the group has one
//! for its topology.
//!
//! [`Reconciler`]: crate::reconciler::Reconciler

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BufMut;
use floodmark_config::StandbySettings;
use floodmark_wire::{Cursor, Malformed, PutExt};

use super::member::{Endpoint, StreamsAssignmentInputs, StreamsMember, StreamsMemberMetadata};
use super::tasks::{TaskCopy, TaskId, TaskRole, TaskSet, partitions_by_subtopology};
use super::{CopartitionGroup, InternalTopic, StreamsGroup, Subtopology, Topology};
use crate::reconciler::{MemberState, RecordFormat, RecordKinds};
use crate::records::{GroupRecordKind, new_value, put_nullable_string, read_millis, read_nullable_string, read_value};
use crate::runtime::CoordinatorRecord;

const TOPOLOGY_VERSION: i16 = 0;
const READY_TOPOLOGY_EPOCH_TAG: u32 = 0;
const ASSIGNMENT_SETTINGS_TAG: u32 = 1;
const ASSIGNMENT_EPOCHS_TAG: u32 = 0;
const STANDBY_REPLICAS_KEY: &str = "num.standby.replicas";
const TAG_KEYS_KEY: &str = "rack.aware.assignment.tags";
/// The first byte of a nullable struct.
const PRESENT: i8 = 1;
const ABSENT: i8 = -1;

impl StreamsGroup {
    /// The record that a new group writes once, with its first member.
    pub fn topology_record(&self) -> Option<CoordinatorRecord> {
        let mut value = new_value(TOPOLOGY_VERSION);
        put_topology(&mut value, &self.topology.as_ref()?.definition);
        Some((self.topology_key(), Some(value)))
    }

    /// The tombstones that delete all the group's records.
    pub fn tombstones(&self) -> Vec<CoordinatorRecord> {
        let mut tombstones = self.reconciler.tombstones();
        tombstones.push((self.topology_key(), None));
        tombstones
    }

    /// Applies one record. `key` is the rest of the record's key, after the group id.
    pub fn replay(&mut self, kind: GroupRecordKind, key: Cursor<'_>, value: Option<&[u8]>) -> Result<(), Malformed> {
        if kind != GroupRecordKind::StreamsTopology {
            return self.reconciler.replay(kind, key, value);
        }
        let topology = value.map(|value| read_topology(&mut read_value(value, TOPOLOGY_VERSION)?)).transpose()?;
        self.set_topology(topology.map(Arc::new));
        Ok(())
    }

    fn topology_key(&self) -> Vec<u8> {
        GroupRecordKind::StreamsTopology.key(&[self.reconciler.group_id()])
    }
}

impl RecordFormat for StreamsMemberMetadata {
    const KINDS: RecordKinds = RecordKinds {
        group_epoch: GroupRecordKind::StreamsGroupEpoch,
        assignment_epoch: GroupRecordKind::StreamsAssignmentEpoch,
        member_metadata: GroupRecordKind::StreamsMemberMetadata,
        target_assignment: GroupRecordKind::StreamsTargetAssignment,
        current_assignment: GroupRecordKind::StreamsCurrentAssignment,
    };
    const STATE_NUMBERS: [(MemberState, i8); 3] =
        [(MemberState::Stable, 1), (MemberState::Unrevoked, 2), (MemberState::Unreleased, 3)];

    fn put_inputs(value: &mut Vec<u8>, inputs: &StreamsAssignmentInputs) {
        let StandbySettings { replicas, tag_keys } = &inputs.standbys;
        let mut settings = BTreeMap::from([(STANDBY_REPLICAS_KEY.to_owned(), replicas.to_string())]);
        if !tag_keys.is_empty() {
            settings.insert(TAG_KEYS_KEY.to_owned(), tag_keys.join(","));
        }
        let mut settings_field = Vec::new();
        put_pairs(&mut settings_field, &settings);
        let epoch_field = inputs.ready_topology_epoch.unwrap_or(-1).to_be_bytes();
        value.put_i64(inputs.topics_fingerprint);
        value
            .put_tagged_fields(&[(READY_TOPOLOGY_EPOCH_TAG, &epoch_field), (ASSIGNMENT_SETTINGS_TAG, &settings_field)]);
    }

    fn read_inputs(value: &mut Cursor<'_>) -> Result<StreamsAssignmentInputs, Malformed> {
        let topics_fingerprint = value.i64()?;
        let mut fields = value.tagged_fields()?;
        let epoch = fields.get_mut(&READY_TOPOLOGY_EPOCH_TAG).map(Cursor::i32).transpose()?;
        let settings = fields.get_mut(&ASSIGNMENT_SETTINGS_TAG).map(read_pairs).transpose()?.unwrap_or_default();
        let standbys = StandbySettings {
            replicas: settings.get(STANDBY_REPLICAS_KEY).and_then(|text| text.parse().ok()).unwrap_or(0),
            tag_keys: StandbySettings::parse_tag_keys(settings.get(TAG_KEYS_KEY).map_or("", String::as_str)),
        };
        let ready_topology_epoch = epoch.filter(|&epoch| epoch >= 0);
        Ok(StreamsAssignmentInputs { topics_fingerprint, ready_topology_epoch, standbys })
    }

    fn put_metadata(value: &mut Vec<u8>, metadata: &Self) {
        put_nullable_string(value, metadata.instance_id.as_deref());
        put_nullable_string(value, metadata.rack.as_deref());
        value.put_compact_string(&metadata.client_id);
        value.put_compact_string(&metadata.client_host);
        value.put_i32(metadata.rebalance_timeout.as_millis() as i32);
        value.put_i32(metadata.topology_epoch);
        value.put_compact_string(&metadata.process_id);
        match &metadata.endpoint {
            None => value.put_i8(ABSENT),
            Some(Endpoint { host, port }) => {
                value.put_i8(PRESENT);
                value.put_compact_string(host);
                value.put_u16(*port);
                value.put_tagged_fields(&[]);
            }
        }
        put_pairs(value, &metadata.tags);
        value.put_tagged_fields(&[]);
    }

    fn read_metadata(value: &mut Cursor<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            instance_id: read_nullable_string(value)?,
            rack: read_nullable_string(value)?,
            client_id: read_string(value)?,
            client_host: read_string(value)?,
            rebalance_timeout: read_millis(value)?,
            topology_epoch: value.i32()?,
            process_id: value.compact_string()?.into(),
            endpoint: read_endpoint(value)?,
            tags: read_pairs(value)?,
            ..Self::default()
        })
    }

    fn put_target(value: &mut Vec<u8>, target: &TaskSet) {
        put_tasks(value, target, None);
        value.put_tagged_fields(&[]);
    }

    fn read_target(value: &mut Cursor<'_>) -> Result<TaskSet, Malformed> {
        Ok(read_tasks(value)?.into_keys().collect())
    }

    fn put_held_units(value: &mut Vec<u8>, member: &StreamsMember) {
        put_tasks(value, &member.current.assigned, Some(&member.assignment_epochs));
        put_tasks(value, &member.current.revoking, Some(&member.assignment_epochs));
        value.put_tagged_fields(&[]);
    }

    fn read_held_units(value: &mut Cursor<'_>, member: &mut StreamsMember) -> Result<(), Malformed> {
        let assigned = read_tasks(value)?;
        let revoking = read_tasks(value)?;
        member.current.assigned = assigned.keys().cloned().collect();
        member.current.revoking = revoking.keys().cloned().collect();
        let with_epoch = |(copy, epoch): (_, Option<i32>)| (copy, epoch.unwrap_or(member.current.epoch));
        member.assignment_epochs = assigned.into_iter().chain(revoking).map(with_epoch).collect();
        Ok(())
    }
}

/// Writes a list for each role. If there are `epochs`, each active task goes with the epoch in which it was assigned.
fn put_tasks(value: &mut Vec<u8>, tasks: &TaskSet, epochs: Option<&BTreeMap<TaskCopy, i32>>) {
    for role in TaskRole::ALL {
        value.put_compact_list(partitions_by_subtopology(tasks, role), |value, (id, partitions)| {
            value.put_compact_string(id);
            value.put_compact_list(partitions.iter().copied(), BufMut::put_i32);
            let Some(epochs) = epochs.filter(|_| role == TaskRole::Active) else {
                value.put_tagged_fields(&[]);
                return;
            };
            let subtopology = Arc::<str>::from(id);
            let mut field = Vec::new();
            field.put_compact_list(partitions, |field, partition| {
                let copy = TaskCopy { role, task: TaskId { subtopology: subtopology.clone(), partition } };
                field.put_i32(epochs.get(&copy).copied().unwrap_or_default());
            });
            value.put_tagged_fields(&[(ASSIGNMENT_EPOCHS_TAG, &field)]);
        });
    }
}

/// Reads a list for each role. Each task comes with the epoch in which it was assigned, if that is stored.
fn read_tasks(value: &mut Cursor<'_>) -> Result<BTreeMap<TaskCopy, Option<i32>>, Malformed> {
    let mut tasks = BTreeMap::new();
    for role in TaskRole::ALL {
        value.compact_list::<(), ()>(|value| {
            let subtopology = Arc::<str>::from(value.compact_string()?);
            let partitions: Vec<i32> = value.compact_list(Cursor::i32)?;
            let epochs: Vec<i32> = match value.tagged_fields()?.get_mut(&ASSIGNMENT_EPOCHS_TAG) {
                Some(field) => field.compact_list(Cursor::i32)?,
                None => Vec::new(),
            };
            for (position, partition) in partitions.into_iter().enumerate() {
                let task = TaskId { subtopology: subtopology.clone(), partition };
                tasks.insert(TaskCopy { role, task }, epochs.get(position).copied());
            }
            Ok(())
        })?;
    }
    Ok(tasks)
}

fn read_endpoint(value: &mut Cursor<'_>) -> Result<Option<Endpoint>, Malformed> {
    if value.i8()? != PRESENT {
        return Ok(None);
    }
    let endpoint = Endpoint { host: read_string(value)?, port: u16::from_be_bytes(value.array()?) };
    value.tagged_fields()?;
    Ok(Some(endpoint))
}

/// The format has lists for source patterns, which are always empty.
fn put_topology(value: &mut Vec<u8>, topology: &Topology) {
    let put_names = |value: &mut Vec<u8>, names: &[String]| {
        value.put_compact_list(names, |value, name| value.put_compact_string(name));
    };
    value.put_i32(topology.epoch);
    value.put_compact_list(&topology.subtopologies, |value, (id, subtopology)| {
        value.put_compact_string(id);
        put_names(value, &subtopology.source_topics);
        put_names(value, &[]);
        value.put_compact_list(&subtopology.changelogs, put_internal_topic);
        put_names(value, &subtopology.repartition_sinks);
        value.put_compact_list(&subtopology.repartition_sources, put_internal_topic);
        value.put_compact_list(&subtopology.copartition_groups, |value, group| {
            for positions in [&group.source_topics[..], &[], &group.repartition_sources] {
                value.put_compact_list(positions.iter().copied(), BufMut::put_i16);
            }
            value.put_tagged_fields(&[]);
        });
        value.put_tagged_fields(&[]);
    });
    value.put_tagged_fields(&[]);
}

fn read_topology(value: &mut Cursor<'_>) -> Result<Topology, Malformed> {
    Ok(Topology { epoch: value.i32()?, subtopologies: value.compact_list(read_subtopology)? })
}

fn read_subtopology(value: &mut Cursor<'_>) -> Result<(Arc<str>, Subtopology), Malformed> {
    let id = value.compact_string()?.into();
    let source_topics = value.compact_list(read_string)?;
    let _source_patterns: Vec<_> = value.compact_list(read_string)?;
    let subtopology = Subtopology {
        source_topics,
        changelogs: value.compact_list(read_internal_topic)?,
        repartition_sinks: value.compact_list(read_string)?,
        repartition_sources: value.compact_list(read_internal_topic)?,
        copartition_groups: value.compact_list(read_copartition_group)?,
    };
    value.tagged_fields()?;
    Ok((id, subtopology))
}

fn read_copartition_group(value: &mut Cursor<'_>) -> Result<CopartitionGroup, Malformed> {
    let source_topics = value.compact_list(Cursor::i16)?;
    let _source_patterns: Vec<_> = value.compact_list(Cursor::i16)?;
    let repartition_sources = value.compact_list(Cursor::i16)?;
    value.tagged_fields()?;
    Ok(CopartitionGroup { source_topics, repartition_sources })
}

fn put_internal_topic(value: &mut Vec<u8>, topic: &InternalTopic) {
    value.put_compact_string(&topic.name);
    value.put_i32(topic.partitions);
    value.put_i16(topic.replication_factor);
    put_pairs(value, &topic.configs);
    value.put_tagged_fields(&[]);
}

fn read_internal_topic(value: &mut Cursor<'_>) -> Result<InternalTopic, Malformed> {
    let topic = InternalTopic {
        name: read_string(value)?,
        partitions: value.i32()?,
        replication_factor: value.i16()?,
        configs: read_pairs(value)?,
    };
    value.tagged_fields()?;
    Ok(topic)
}

fn put_pairs(value: &mut Vec<u8>, pairs: &BTreeMap<String, String>) {
    value.put_compact_list(pairs, |value, (key, text)| {
        value.put_compact_string(key);
        value.put_compact_string(text);
        value.put_tagged_fields(&[]);
    });
}

fn read_pairs(value: &mut Cursor<'_>) -> Result<BTreeMap<String, String>, Malformed> {
    value.compact_list(|value| {
        let pair = (read_string(value)?, read_string(value)?);
        value.tagged_fields()?;
        Ok(pair)
    })
}

fn read_string(value: &mut Cursor<'_>) -> Result<String, Malformed> {
    value.compact_string().map(str::to_owned)
}
