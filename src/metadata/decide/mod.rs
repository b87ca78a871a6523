//! The controller's decisions. Each [`Decision`] is a request that adds changes to a [`DraftBatch`] and returns a
//! response. The controller holds that response back until the batch has committed.

mod access;
mod brokers;
mod damage;
mod elections;
mod events;
mod format;
mod growth;
mod isr;
mod placement;
mod reassignment;
mod recovery;
mod settings;
#[cfg(test)]
mod tests;
mod topics;

use std::sync::Arc;

use floodmark_host::PlantedBugs;
use floodmark_wire::{ApiError, ErrorCode, PartitionId, native};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use access::{AccessEdit, AlterAccess, SetTokenExpiry};
pub use brokers::{
    AllocateProducerIds, BrokerIdAndEpoch, GenerateNodeId, Register, SetBrokerState, Unregister, UpdateBroker,
};
pub use damage::{ForfeitLogs, TakeOffline};
pub use elections::{elect_preferred_leaders, reconcile_partitions};
pub use events::RecordEvents;
pub use format::RaiseFormat;
pub use growth::GrowTopic;
pub use isr::{AlterIsr, IsrProposal};
pub use reassignment::Reassign;
pub use recovery::{ElectLeaders, LogReport, LogReports, ReportLogs};
pub use settings::{AlterSettings, SettingEdit, SettingsTarget, parse_limit};
pub use topics::{
    CreatePartitions, CreateTopic, DeleteTopic, FindTopic, MAX_TOPIC_NAME_LENGTH, TopicLayout, check_new_partitions,
    check_topic_name,
};

use crate::{MetadataChange, MetadataImage, MetadataRecord, Partition, PartitionChangeCause};

/// Decisions stop being added to a batch at this size, so that committing one never holds up the quorum for long.
const FULL_BATCH_BYTES: usize = 512 << 10;

/// The limit on the size of all the metadata. A snapshot must be read and sent as one value, which can be a third
/// larger than this.
const MAX_METADATA_BYTES: usize = 192 << 20;

/// The most partitions that one decision should name, which keeps it within one batch.
pub const MAX_PARTITIONS_PER_DECISION: usize = 5000;

/// The next batch while it is being decided: its changes so far, and the image as it will be if they commit.
pub struct DraftBatch<'a> {
    image: MetadataImage,
    changes: Vec<MetadataChange>,
    size_bytes: usize,
    /// The controller's log reports, which outlive the batch and are never committed.
    log_reports: &'a mut LogReports,
    max_partitions: usize,
    planted: PlantedBugs,
}

impl<'a> DraftBatch<'a> {
    pub fn new(
        image: MetadataImage,
        log_reports: &'a mut LogReports,
        max_partitions: usize,
        planted: PlantedBugs,
    ) -> Self {
        Self { image, changes: Vec::new(), size_bytes: 0, log_reports, max_partitions, planted }
    }

    pub fn image(&self) -> &MetadataImage {
        &self.image
    }

    pub fn is_full(&self) -> bool {
        self.size_bytes >= FULL_BATCH_BYTES
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn into_changes(self) -> Vec<MetadataChange> {
        self.changes
    }

    pub fn put(&mut self, record: MetadataRecord) {
        self.push(MetadataChange::Put(record));
    }

    fn push(&mut self, change: MetadataChange) {
        self.size_bytes += change.size_bytes();
        self.image.apply(&change);
        self.changes.push(change);
    }

    /// Runs `decide`, and undoes and refuses it if it makes the metadata grow past its size limit.
    fn within_size_limit<T>(&mut self, decide: impl FnOnce(&mut Self) -> Result<T, ApiError>) -> Result<T, ApiError> {
        let image_before = self.image.clone();
        let change_count_before = self.changes.len();
        let size_bytes_before = self.size_bytes;
        let response = decide(self)?;
        if self.image.size_bytes() <= MAX_METADATA_BYTES.max(image_before.size_bytes()) {
            return Ok(response);
        }
        self.changes.truncate(change_count_before);
        self.image = image_before;
        self.size_bytes = size_bytes_before;
        let problem =
            format!("The topics, settings and ACLs of a cluster can take {} MiB in all.", MAX_METADATA_BYTES >> 20);
        Err(ApiError::new(ErrorCode::PolicyViolation, problem))
    }

    /// Replaces a partition's metadata. It finishes the partition's reassignment if that has become possible, raises the
    /// partition epoch, and raises the leader epoch if the leader has changed or a replica is removed.
    fn update_partition(&mut self, id: PartitionId, old: &Partition, mut new: Partition, cause: PartitionChangeCause) {
        reassignment::finish_reassignment_if_ready(self, id, &mut new);
        // A change of replicas is recorded as a reassignment, except that an unclean election must never be hidden.
        let is_reassignment = new.replicas != old.replicas && cause != PartitionChangeCause::UncleanElection;
        new.cause = if is_reassignment { PartitionChangeCause::Reassignment } else { cause };
        new.partition_epoch = old.partition_epoch.next();
        // In a new epoch the leader forgets a removed replica's position, which would be wrong if it were added again.
        if new.leader != old.leader || old.replicas.iter().any(|id| !new.replicas.contains(id)) {
            new.leader_epoch = old.leader_epoch.next();
        }
        self.put(MetadataRecord::Partition(id, Arc::new(new)));
    }
}

/// A request that the controller decides against the metadata.
pub trait Decision: Into<Command> {
    type Response: Serialize + DeserializeOwned;

    /// Adds this decision's changes to `draft`. On an error, the draft is left as it was.
    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Self::Response, ApiError>;
}

macro_rules! commands {
    ($($name:ident),* $(,)?) => {
        /// Any decision, on its way to the controller. Nodes exchange these, so new variants go at the end.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Command {
            $($name($name)),*
        }

        $(impl From<$name> for Command {
            fn from(decision: $name) -> Self {
                Self::$name(decision)
            }
        })*

        impl Command {
            /// Runs the decision, and returns its response in encoded form.
            fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Vec<u8>, ApiError> {
                draft.within_size_limit(|draft| match self {
                    $(Self::$name(decision) => decision.decide(draft).map(|response| native::encode(&response))),*
                })
            }
        }
    };
}

commands!(
    GenerateNodeId,
    Register,
    SetBrokerState,
    AllocateProducerIds,
    AlterIsr,
    ReportLogs,
    CreateTopic,
    FindTopic,
    DeleteTopic,
    CreatePartitions,
    ForfeitLogs,
    ElectLeaders,
    AlterSettings,
    Reassign,
    TakeOffline,
    Unregister,
    RaiseFormat,
    AlterAccess,
    GrowTopic,
    RecordEvents,
    UpdateBroker,
    SetTokenExpiry,
);
