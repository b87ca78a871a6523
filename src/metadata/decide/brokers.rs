//! Decisions about brokers: their ids, their registration and state, and their blocks of producer ids.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use floodmark_host::Address;
use floodmark_wire::{ApiError, BrokerEpoch, DirectoryId, ErrorCode, FormatLevel, IncarnationId, NodeId, ProducerId};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch, growth};
use crate::{BrokerRegistration, BrokerState, MetadataImage, MetadataRecord, PossibleLoss, PossibleLosses};

const PRODUCER_ID_BLOCK_SIZE: i64 = 1000;

/// Identifies one incarnation of a broker, which is one run of its process. Each registration gets a higher epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BrokerIdAndEpoch {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
}

impl BrokerIdAndEpoch {
    /// The broker's registration, or `StaleBrokerEpoch` if the broker is not registered with this epoch.
    pub fn find_registration(self, image: &MetadataImage) -> Result<&Arc<BrokerRegistration>, ApiError> {
        image.broker(self.id).filter(|broker| broker.epoch == self.epoch).ok_or_else(|| {
            ApiError::new(ErrorCode::StaleBrokerEpoch, format!("another process has registered as broker {}", self.id))
        })
    }

    /// Whether the broker is active, and still has this epoch.
    pub fn is_active(self, image: &MetadataImage) -> bool {
        image.active_broker(self.id).is_some_and(|broker| broker.epoch == self.epoch)
    }
}

impl BrokerRegistration {
    pub fn id_and_epoch(&self) -> BrokerIdAndEpoch {
        BrokerIdAndEpoch { id: self.id, epoch: self.epoch }
    }
}

/// Generates an id for a broker that has none. Asking again for the same directory gives the same id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerateNodeId {
    pub directory: DirectoryId,
    /// The new id is higher than this, and than every id in use.
    pub above: NodeId,
}

impl Decision for GenerateNodeId {
    type Response = NodeId;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<NodeId, ApiError> {
        let image = draft.image();
        if let Some(&id) = image.generated_node_ids.get(&self.directory) {
            return Ok(id);
        }
        let taken = image.generated_node_ids.values().copied().chain(image.brokers().map(|broker| broker.id));
        let highest = taken.fold(self.above, NodeId::max);
        if highest.next() == highest {
            return Err(ApiError::new(ErrorCode::InvalidRequest, format!("there is no id above {highest}")));
        }
        draft.put(MetadataRecord::GeneratedNodeId(self.directory, highest.next()));
        Ok(highest.next())
    }
}

/// Registers a new incarnation of a broker, fenced, and responds with its broker epoch. Reconciling the partitions then
/// removes the old incarnation from every leadership and ISR. A retry gets the same epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Register {
    pub id: NodeId,
    pub incarnation: IncarnationId,
    pub directories: Vec<DirectoryId>,
    pub endpoints: BTreeMap<String, Address>,
    pub rack: Option<String>,
    pub default_min_isr: u32,
    pub allows_unclean_election: bool,
    pub newest_format: FormatLevel,
    /// The broker epoch that `losses` are measured from, if the broker's disk records it.
    pub previous_epoch: Option<BrokerEpoch>,
    pub losses: PossibleLosses,
}

impl Decision for Register {
    type Response = BrokerEpoch;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<BrokerEpoch, ApiError> {
        let Self { id, incarnation, directories, endpoints, rack, default_min_isr, allows_unclean_election, .. } = self;
        let mut epoch = BrokerEpoch(draft.image().version as i64 + 1);
        let mut losses = self.losses;
        let newest_format = self.newest_format;
        draft
            .image()
            .format_level
            .check_supported(newest_format)
            .map_err(|reason| ApiError::new(ErrorCode::UnsupportedVersion, reason))?;
        if let Some(previous) = draft.image().broker(id) {
            if previous.incarnation == incarnation {
                return Ok(previous.epoch);
            }
            // The controller has already checked that no process still runs on one of these directories, or on a copy.
            // If only some directories are the same, the broker itself reports what the others held as lost.
            let has_same_disks = previous.directories.iter().any(|directory| directories.contains(directory));
            if !has_same_disks && previous.state == BrokerState::Active {
                let problem = format!(
                    "a live broker with other data directories already has the id {id}; give this node another \
                     node.id, or stop that broker"
                );
                return Err(ApiError::new(ErrorCode::DuplicateBrokerRegistration, problem));
            }
            let unreported_loss = if !has_same_disks {
                Some(PossibleLoss::Certain)
            } else if self.previous_epoch != Some(previous.epoch) {
                // The reported losses are not measured from the incarnation that the partitions rely on.
                Some(PossibleLoss::Unknown)
            } else {
                None
            };
            losses.all_logs = losses.all_logs.max(unreported_loss);
            // The previous incarnation's losses still count, if they have not been reconciled yet.
            losses.merge(&previous.losses);
            epoch = epoch.max(previous.epoch.next());
        }
        let broker = BrokerRegistration {
            id,
            epoch,
            incarnation,
            directories,
            endpoints,
            rack,
            default_min_isr,
            allows_unclean_election,
            newest_format,
            state: BrokerState::Fenced,
            losses,
            is_reconciled: false,
        };
        draft.put(MetadataRecord::Broker(Arc::new(broker)));
        Ok(epoch)
    }
}

/// Activates, fences or stops a broker. A change that is not possible yet, or no longer possible, is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetBrokerState {
    pub broker: BrokerIdAndEpoch,
    pub state: BrokerState,
}

impl Decision for SetBrokerState {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let broker = self.broker.find_registration(draft.image())?;
        let is_possible = match (broker.state, self.state) {
            // Until the broker is reconciled, some partition may still name it as leader in an epoch that it has lost.
            (BrokerState::Fenced | BrokerState::Silent, BrokerState::Active) => broker.is_reconciled,
            (BrokerState::Stopped | BrokerState::Unregistered, _) | (BrokerState::Fenced, BrokerState::Silent) => false,
            (old, new) => old != new,
        };
        if is_possible {
            draft.put(MetadataRecord::Broker(Arc::new(BrokerRegistration {
                state: self.state,
                is_reconciled: false,
                ..BrokerRegistration::clone(broker)
            })));
        }
        Ok(())
    }
}

/// Tells the controller what a broker's run-time settings have changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateBroker {
    pub broker: BrokerIdAndEpoch,
    pub endpoints: BTreeMap<String, Address>,
    pub is_cordoned: bool,
}

impl UpdateBroker {
    pub fn is_needed(&self, image: &MetadataImage) -> bool {
        self.broker.find_registration(image).is_ok_and(|broker| broker.endpoints != self.endpoints)
            || image.is_cordoned(self.broker.id) != self.is_cordoned
    }
}

impl Decision for UpdateBroker {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let broker = self.broker.find_registration(draft.image())?.clone();
        if broker.endpoints != self.endpoints {
            let updated = BrokerRegistration { endpoints: self.endpoints, ..BrokerRegistration::clone(&broker) };
            draft.put(MetadataRecord::Broker(Arc::new(updated)));
        }
        if draft.image().is_cordoned(broker.id) != self.is_cordoned {
            draft.put(MetadataRecord::Cordoned(broker.id, self.is_cordoned));
        }
        Ok(())
    }
}

/// Takes a broker out of the cluster, until it starts again. Its replicas stay assigned to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Unregister(pub NodeId);

impl Decision for Unregister {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let not_registered =
            || ApiError::new(ErrorCode::BrokerIdNotRegistered, format!("Broker {} is not registered.", self.0));
        let broker =
            draft.image().registered_brokers().find(|broker| broker.id == self.0).ok_or_else(not_registered)?;
        let record = BrokerRegistration {
            state: BrokerState::Unregistered,
            is_reconciled: false,
            ..BrokerRegistration::clone(broker)
        };
        draft.put(MetadataRecord::Broker(Arc::new(record)));
        growth::clear_goals_lowered_for_removal(draft);
        Ok(())
    }
}

/// Allocates a block of producer ids that no other broker will ever be given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AllocateProducerIds;

impl Decision for AllocateProducerIds {
    type Response = Range<i64>;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Range<i64>, ApiError> {
        let first = draft.image().next_producer_id.0;
        draft.put(MetadataRecord::NextProducerId(ProducerId(first + PRODUCER_ID_BLOCK_SIZE)));
        Ok(first..first + PRODUCER_ID_BLOCK_SIZE)
    }
}
