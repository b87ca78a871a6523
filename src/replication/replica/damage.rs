//! Damage to data that was written whole. It is no torn tail: the replica first gives up being electable, and only
//! then sets the damaged part aside and fetches it again. The last complete copy is never cut.

use std::fmt::Display;
use std::io::ErrorKind;

use floodmark_host::DiskError;
use floodmark_metadata::Partition;
use floodmark_wire::Offset;

use super::{Event, Following, Replica, Role, State};

#[derive(Clone, Copy, Debug)]
pub struct Damage {
    pub from: Offset,
    /// Whether the rest of the log can still be served, if there is no better copy.
    pub is_usable: bool,
}

impl Replica {
    pub(crate) fn damage(&self) -> Option<Damage> {
        self.state.lock().damage
    }

    pub(super) fn note_damage(&self, state: &mut State, mut damage: Damage, problem: &dyn Display) {
        match state.damage {
            Some(known) if known.from <= damage.from && (damage.is_usable || !known.is_usable) => return,
            Some(known) => {
                damage = Damage { from: known.from.min(damage.from), is_usable: known.is_usable && damage.is_usable }
            }
            None => {}
        }
        tracing::error!("{} is damaged, and will be repaired if another replica is complete: {problem}", self.name);
        state.damage = Some(damage);
        self.shared.damaged.mark(self.id());
    }

    /// A write or a sync that finds one of the log's files gone will never succeed by trying again.
    pub(super) fn note_missing_file(&self, state: &mut State, error: &DiskError) {
        if error.kind() == ErrorKind::NotFound {
            self.note_damage(state, Damage { from: Offset(0), is_usable: true }, error);
        }
    }

    /// For each new record of the partition, which may also be what lets a repair begin.
    pub(super) fn check_for_damage(&self, state: &mut State, partition: &Partition) {
        // No checksum covers a batch's epoch, and such a log would win any comparison and then refuse every write.
        if state.log.end().epoch > Some(partition.leader_epoch) {
            let from = state.log.end_of_epoch(Some(partition.leader_epoch)).end_offset;
            self.note_damage(state, Damage { from, is_usable: false }, &"it claims a leader epoch that has not begun");
        }
        if state.damage.is_some() {
            self.shared.damaged.mark(self.id());
        }
    }

    /// For once the controller has taken away this replica's standing. Blocks.
    pub(crate) fn cut_damage(&self) {
        let (_turn, mut state) = (self.disk_turn.lock(), self.state.lock());
        let (Some(damage), Role::Follower(Following { partition, .. })) = (state.damage, &state.role) else {
            return;
        };
        // The replica that stood in may have died since.
        if partition.is_electable(self.shared.broker.id) || damage.is_usable && partition.leader.is_none() {
            return;
        }
        let has_no_source = partition.leader.is_none();
        state.damage = None;
        let cut = state.log.set_aside_from(damage.from, has_no_source, self.shared.host.wall_clock_ms());
        let end = state.log.end_offset();
        tracing::warn!("{} is fetched again from offset {end}; the damaged segment is kept beside it", self.name);
        self.shared.host.witness(&Event::Repaired);
        self.after_cut(state, cut);
    }
}

impl State {
    pub(super) fn is_usable(&self) -> bool {
        self.damage.is_none_or(|damage| damage.is_usable)
    }
}
