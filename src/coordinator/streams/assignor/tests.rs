use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

/// An application whose members keep their targets from one assignment to the next.
struct Application {
    tasks: Vec<AssignorTask>,
    members: Vec<(StreamsMemberMetadata, TaskSet)>,
    standbys: StandbySettings,
}

fn task(subtopology: &str, partition: i32) -> TaskId {
    TaskId { subtopology: subtopology.into(), partition }
}

impl Application {
    /// The subtopology `0` has no state, and `1` has. Each has `partitions` tasks.
    fn new(partitions: i32, replicas: usize) -> Self {
        let tasks = |id| (0..partitions).map(move |index| AssignorTask { id: task(id, index), has_state: id == "1" });
        let standbys = StandbySettings { replicas, tag_keys: StandbySettings::parse_tag_keys("zone") };
        Self { tasks: tasks("0").chain(tasks("1")).collect(), members: Vec::new(), standbys }
    }

    fn add_process(&mut self, id: &str, threads: usize, zone: Option<&str>) {
        let tags = zone.map(|zone| ("zone".to_owned(), zone.to_owned())).into_iter().collect();
        let metadata = StreamsMemberMetadata { process_id: id.into(), tags, ..StreamsMemberMetadata::default() };
        self.members.extend(vec![(metadata, TaskSet::new()); threads]);
    }

    fn assign(&mut self) {
        let members =
            self.members.iter().map(|(metadata, previous_target)| AssignorMember { metadata, previous_target });
        let targets = assign(&self.tasks, &Vec::from_iter(members), &self.standbys);
        for ((_, target), new) in self.members.iter_mut().zip(targets) {
            *target = new;
        }
    }

    fn tasks_of(&self, process: &str, role: TaskRole) -> BTreeSet<TaskId> {
        let members = self.members.iter().filter(|(metadata, _)| *metadata.process_id == *process);
        members.flat_map(|(_, target)| target).filter(|copy| copy.role == role).map(|copy| copy.task.clone()).collect()
    }

    fn holders(&self, id: &TaskId) -> Vec<(&StreamsMemberMetadata, TaskRole)> {
        let copies = self.members.iter().flat_map(|(metadata, target)| target.iter().map(move |copy| (metadata, copy)));
        copies.filter(|(_, copy)| copy.task == *id).map(|(metadata, copy)| (metadata, copy.role)).collect()
    }

    fn active_copies(&self) -> Vec<TaskSet> {
        let active = |target: &TaskSet| target.iter().filter(|copy| copy.role == TaskRole::Active).cloned().collect();
        self.members.iter().map(|(_, target)| active(target)).collect()
    }
}

#[test]
fn a_new_process_takes_a_share_of_each_subtopology_and_nothing_else_moves() {
    let mut application = Application::new(6, 0);
    application.add_process("a", 1, None);
    application.add_process("b", 1, None);
    application.assign();
    let before = application.active_copies();
    application.add_process("c", 1, None);
    application.assign();
    for (before, after) in before.iter().zip(application.active_copies()) {
        assert!(after.is_subset(before));
    }
    let taken = application.tasks_of("c", TaskRole::Active);
    assert_eq!(Vec::from_iter(taken.iter().map(|task| &*task.subtopology)), ["0", "0", "1", "1"]);
}

#[test]
fn the_tasks_of_a_lost_process_go_to_their_standbys() {
    let mut application = Application::new(6, 1);
    for id in ["a", "b", "c"] {
        application.add_process(id, 1, None);
    }
    application.assign();
    let lost = application.tasks_of("c", TaskRole::Active);
    let standbys = ["a", "b"].map(|id| &application.tasks_of(id, TaskRole::Standby) & &lost);
    assert_eq!(standbys.iter().map(BTreeSet::len).sum::<usize>(), 2);
    application.members.pop();
    application.assign();
    for (id, standbys) in ["a", "b"].into_iter().zip(standbys) {
        assert!(standbys.is_subset(&application.tasks_of(id, TaskRole::Active)));
    }
}

#[test]
fn a_task_goes_to_the_process_that_reports_the_most_of_its_state() {
    let mut application = Application::new(2, 0);
    for (id, offset) in [("a", 5), ("b", 90), ("c", 7)] {
        application.add_process(id, 1, None);
        application.members.last_mut().unwrap().0.task_offsets = BTreeMap::from([(task("1", 0), offset)]).into();
    }
    application.assign();
    assert!(application.tasks_of("b", TaskRole::Active).contains(&task("1", 0)));
}

#[test]
fn processes_share_the_tasks_when_there_are_more_threads_than_tasks() {
    let mut application = Application::new(2, 0);
    application.add_process("a", 4, None);
    application.add_process("b", 4, None);
    application.assign();
    assert_eq!(["a", "b"].map(|id| application.tasks_of(id, TaskRole::Active).len()), [2, 2]);
}

#[test]
fn the_copies_of_a_task_are_in_different_zones() {
    let mut application = Application::new(12, 2);
    for (id, zone) in [("a", "x"), ("b", "x"), ("c", "x"), ("d", "y"), ("e", "y"), ("f", "z")] {
        application.add_process(id, 2, Some(zone));
    }
    application.assign();
    for partition in 0..12 {
        let holders = application.holders(&task("1", partition));
        assert_eq!(BTreeSet::from_iter(holders.iter().map(|(metadata, _)| &metadata.tags["zone"])).len(), 3);
    }
}

#[test]
fn the_largest_group_is_assigned_evenly() {
    let mut application = Application::new(10_000, 2);
    for process in 0..500 {
        application.add_process(&process.to_string(), 4, Some(["x", "y", "z"][process % 3]));
    }
    application.assign();
    let loads = BTreeSet::from_iter(application.members.iter().map(|(_, target)| target.len()));
    assert!(loads.iter().all(|load| (19..=21).contains(load)), "{loads:?}");
}

proptest! {
    #[test]
    fn every_assignment_is_complete_balanced_and_sticky(
        partitions in 0..20,
        replicas in 0..3_usize,
        changes in prop::collection::vec((0..6_usize, 0..4_usize, prop::option::of("[xy]")), 1..12),
    ) {
        let mut application = Application::new(partitions, replicas);
        for (process, threads, zone) in changes {
            let id = process.to_string();
            application.members.retain(|(metadata, _)| *metadata.process_id != *id);
            application.add_process(&id, threads, zone.as_deref());
            application.assign();
            let processes = BTreeSet::from_iter(application.members.iter().map(|(it, _)| &it.process_id)).len();
            for AssignorTask { id, has_state } in &application.tasks {
                let holders = application.holders(id);
                let copies = processes.min(if *has_state { 1 + replicas } else { 1 });
                prop_assert_eq!(holders.len(), copies);
                prop_assert_eq!(BTreeSet::from_iter(holders.iter().map(|(it, _)| &it.process_id)).len(), copies);
                prop_assert_eq!(holders.iter().filter(|(_, role)| *role == TaskRole::Active).count(), copies.min(1));
            }
            let active = application.active_copies();
            let counts = || active.iter().map(TaskSet::len);
            prop_assert!(counts().max() <= counts().min().map(|min| min + 1));
            application.assign();
            prop_assert_eq!(application.active_copies(), active);
        }
    }
}
