//! Tasks, which are what a streams group assigns. A task runs one subtopology on one partition of each of its sources.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{ApiError, ErrorCode};

use crate::reconciler::Unit;

/// The most tasks in a group. With two standby copies of each, and subtopology ids as short as Kafka Streams's, the
/// assignment still fits in one batch of records.
pub const MAX_TASKS: usize = 20_000;
pub const MAX_SUBTOPOLOGY_ID_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId {
    pub subtopology: Arc<str>,
    pub partition: i32,
}

/// What a member does with its copy of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskRole {
    /// It processes the task's records.
    Active,
    /// It keeps the task's state up to date, so that it can take over.
    Standby,
    /// It builds up the task's state before the task moves to it. Members may report this role, but none is given it.
    Warmup,
}

/// A task in one role.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskCopy {
    pub role: TaskRole,
    pub task: TaskId,
}

/// An assignment, or any other set of copies of tasks.
pub type TaskSet = BTreeSet<TaskCopy>;

/// For each task, the sum of the offsets in its changelogs.
pub type TaskOffsets = BTreeMap<TaskId, i64>;

impl TaskRole {
    /// In the order in which messages and records list them.
    pub const ALL: [Self; 3] = [Self::Active, Self::Standby, Self::Warmup];
}

impl Unit for TaskCopy {
    /// A member that turns a standby copy into the active one, or the reverse, keeps the task's state open.
    fn lesser_form(&self) -> Option<Self> {
        (self.role == TaskRole::Active).then(|| Self { role: TaskRole::Standby, task: self.task.clone() })
    }
}

/// The tasks that `tasks` has in `role`, in the form that messages and records use.
pub fn partitions_by_subtopology(tasks: &TaskSet, role: TaskRole) -> BTreeMap<&str, Vec<i32>> {
    let mut subtopologies = BTreeMap::<_, Vec<_>>::new();
    for TaskCopy { task, .. } in tasks.iter().filter(|copy| copy.role == role) {
        subtopologies.entry(&*task.subtopology).or_default().push(task.partition);
    }
    subtopologies
}

/// Builds a set from a request's lists of partitions by role and subtopology, unless it is larger than any group's.
pub fn collect_tasks<'a>(lists: impl Iterator<Item = (TaskRole, &'a str, &'a [i32])>) -> Result<TaskSet, ApiError> {
    let mut tasks = TaskSet::new();
    for (role, subtopology, partitions) in lists {
        check_task_list(subtopology, tasks.len() + partitions.len())?;
        let subtopology = Arc::<str>::from(subtopology);
        let copy = |&partition| TaskCopy { role, task: TaskId { subtopology: subtopology.clone(), partition } };
        tasks.extend(partitions.iter().map(copy));
    }
    Ok(tasks)
}

/// Builds a map from a request's subtopologies, partitions and offsets, unless it is larger than any group's.
pub fn collect_task_offsets<'a>(entries: impl Iterator<Item = (&'a str, i32, i64)>) -> Result<TaskOffsets, ApiError> {
    let mut offsets = TaskOffsets::new();
    for (subtopology, partition, offset) in entries {
        check_task_list(subtopology, offsets.len() + 1)?;
        offsets.insert(TaskId { subtopology: subtopology.into(), partition }, offset);
    }
    Ok(offsets)
}

fn check_task_list(subtopology: &str, task_count: usize) -> Result<(), ApiError> {
    let problem = if subtopology.len() > MAX_SUBTOPOLOGY_ID_BYTES {
        format!("A subtopology id may have {MAX_SUBTOPOLOGY_ID_BYTES} bytes at most.")
    } else if task_count > MAX_TASKS {
        format!("A member may report {MAX_TASKS} tasks at most.")
    } else {
        return Ok(());
    };
    Err(ApiError::new(ErrorCode::InvalidRequest, problem))
}
