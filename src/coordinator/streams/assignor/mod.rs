//! The `sticky` task assignor. In order of importance, it
//!
//! 1. gives a process at most one copy of a task, since its members share their state directory and fail together,
//! 2. gives every member the same number of active tasks, to within one,
//! 3. puts the copies of a task in processes whose tags differ, and
//! 4. puts each copy where the task's state already is.
//!
//! Members, processes and tasks are referred to by their positions in lists.

mod loads;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use floodmark_config::StandbySettings;

use loads::Loads;

use super::{StreamsMemberMetadata, TaskCopy, TaskId, TaskRole, TaskSet};

/// How many of the least loaded processes are compared by their tags when a standby copy is placed, so that the cost of
/// a copy does not grow with the number of processes.
const MAX_PROCESSES_COMPARED: usize = 64;

pub struct AssignorTask {
    pub id: TaskId,
    /// Only a task with state has standby copies.
    pub has_state: bool,
}

pub struct AssignorMember<'a> {
    pub metadata: &'a StreamsMemberMetadata,
    pub previous_target: &'a TaskSet,
}

/// Returns each member's target. `tasks` must be sorted by id.
pub fn assign(tasks: &[AssignorTask], members: &[AssignorMember<'_>], standbys: &StandbySettings) -> Vec<TaskSet> {
    let mut targets = vec![TaskSet::new(); members.len()];
    if members.is_empty() {
        return targets;
    }
    let mut placement = Placement::new(tasks, members, &standbys.tag_keys);
    placement.place_active_copies();
    placement.place_standby_copies(standbys.replicas);
    for (task, holders) in tasks.iter().zip(placement.holders) {
        for (rank, member) in holders.into_iter().enumerate() {
            let role = if rank == 0 { TaskRole::Active } else { TaskRole::Standby };
            targets[member].insert(TaskCopy { role, task: task.id.clone() });
        }
    }
    targets
}

/// How a member has come by a task's state. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StateSource {
    Active,
    Standby,
    /// The member is not assigned the task, and reports state up to this offset on its disk.
    Disk(Reverse<i64>),
}

/// An assignment that is being built.
struct Placement<'a> {
    tasks: &'a [AssignorTask],
    /// For each task, the members that have some of its state, best first.
    sources: Vec<Vec<(StateSource, usize)>>,
    /// For each member, its value of each tag that copies are spread by.
    tag_values: Vec<Vec<Option<&'a String>>>,
    /// For each task, the members that have been given a copy. The first has the active one.
    holders: Vec<Vec<usize>>,
    loads: Loads,
}

impl<'a> Placement<'a> {
    fn new(tasks: &'a [AssignorTask], members: &[AssignorMember<'a>], tag_keys: &[String]) -> Self {
        let mut sources = vec![Vec::new(); tasks.len()];
        for (member, AssignorMember { metadata, previous_target }) in members.iter().enumerate() {
            let assigned = previous_target.iter().map(|copy| {
                (&copy.task, if copy.role == TaskRole::Active { StateSource::Active } else { StateSource::Standby })
            });
            let on_disk = metadata.task_offsets.iter().map(|(id, &offset)| (id, StateSource::Disk(Reverse(offset))));
            for (id, source) in assigned.chain(on_disk) {
                if let Ok(task) = tasks.binary_search_by_key(&id, |task| &task.id) {
                    sources[task].push((source, member));
                }
            }
        }
        for of_task in &mut sources {
            of_task.sort();
        }
        let mut processes = BTreeMap::<&str, Vec<usize>>::new();
        for (position, member) in members.iter().enumerate() {
            processes.entry(&member.metadata.process_id).or_default().push(position);
        }
        let tag_values = |it: &AssignorMember<'a>| tag_keys.iter().map(|key| it.metadata.tags.get(key)).collect();
        Self {
            tasks,
            sources,
            tag_values: members.iter().map(tag_values).collect(),
            holders: vec![Vec::new(); tasks.len()],
            loads: Loads::new(processes.into_values().collect()),
        }
    }

    fn place_active_copies(&mut self) {
        self.loads.expect_total(self.tasks.len());
        // A member that has too many tasks keeps the lowest partitions, and so keeps a share of every subtopology.
        let mut by_partition = Vec::from_iter(0..self.tasks.len());
        by_partition.sort_by_key(|&task| self.tasks[task].id.partition);
        for &task in &by_partition {
            if let Some(&(StateSource::Active, member)) = self.sources[task].first()
                && self.loads.has_room(member)
            {
                self.place(task, member);
            }
        }
        for &task in &by_partition {
            if self.holders[task].is_empty()
                && let Some(member) = { self.members_with_state(task).next() }
            {
                self.place(task, member);
            }
        }
        for task in 0..self.tasks.len() {
            if self.holders[task].is_empty()
                && let Some(member) = { self.loads.least_loaded_per_process().next() }
            {
                self.place(task, member);
            }
        }
    }

    fn place_standby_copies(&mut self, replicas: usize) {
        let replicas = replicas.min(self.loads.process_count() - 1);
        let stateful = Vec::from_iter((0..self.tasks.len()).filter(|&task| self.tasks[task].has_state));
        self.loads.expect_total(self.tasks.len() + replicas * stateful.len());
        // The copies that can stay go first, or new ones would take up their members' room.
        for &task in &stateful {
            while self.holders[task].len() <= replicas {
                let can_stay = |&member: &usize| self.may_hold(task, member) && self.shared_tags(task, member) == 0;
                let Some(member) = self.members_with_state(task).find(can_stay) else { break };
                self.place(task, member);
            }
        }
        for &task in &stateful {
            while self.holders[task].len() <= replicas {
                let Some(member) = self.best_member_for_standby(task) else { break };
                self.place(task, member);
            }
        }
    }

    /// The member that shares the fewest tags with the task's other copies. Among equals it is one that has the task's
    /// state, or else the least loaded.
    fn best_member_for_standby(&self, task: usize) -> Option<usize> {
        let candidates = self.members_with_state(task).chain(self.loads.least_loaded_per_process());
        let mut best: Option<(usize, usize)> = None;
        for member in candidates.filter(|&member| self.may_hold(task, member)).take(MAX_PROCESSES_COMPARED) {
            let shared = self.shared_tags(task, member);
            if shared == 0 {
                return Some(member);
            }
            if best.is_none_or(|(fewest, _)| shared < fewest) {
                best = Some((shared, member));
            }
        }
        best.map(|(_, member)| member)
    }

    /// The members that have room, and whose process has state of `task`, best first.
    fn members_with_state(&self, task: usize) -> impl Iterator<Item = usize> {
        self.sources[task].iter().filter_map(|&(_, member)| self.loads.member_with_room_beside(member))
    }

    /// Whether the member's process has no copy of `task` yet.
    fn may_hold(&self, task: usize, member: usize) -> bool {
        self.holders[task].iter().all(|&holder| self.loads.process_of(holder) != self.loads.process_of(member))
    }

    /// How many times a copy of `task` has the same value of a tag as `member` has.
    fn shared_tags(&self, task: usize, member: usize) -> usize {
        let pairs = self.holders[task].iter().flat_map(|&it| self.tag_values[it].iter().zip(&self.tag_values[member]));
        pairs.filter(|(theirs, own)| own.is_some() && theirs == own).count()
    }

    fn place(&mut self, task: usize, member: usize) {
        self.holders[task].push(member);
        self.loads.add_copy(member);
    }
}
