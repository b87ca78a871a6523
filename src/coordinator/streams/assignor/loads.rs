//! How many copies of tasks each member has been given, and which members have room for more.

use std::collections::BTreeSet;

/// A member's place in the order of who gets the next copy.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct MemberLoad {
    copies: usize,
    /// The member's position within its process. It makes equally loaded processes take turns.
    rank: usize,
    process: usize,
    member: usize,
}

pub struct Loads {
    members: Vec<MemberLoad>,
    /// For each process, its members in order of load.
    by_process: Vec<BTreeSet<MemberLoad>>,
    /// The least loaded member of each process.
    least_loaded: BTreeSet<MemberLoad>,
    /// How many copies every member should get.
    share: usize,
    /// How many more members may get one copy above `share`.
    spare_copies: usize,
}

impl Loads {
    /// `processes` lists the members of each process. There must be at least one member.
    pub fn new(processes: Vec<Vec<usize>>) -> Self {
        let mut members = vec![MemberLoad::default(); processes.iter().map(Vec::len).sum()];
        let mut by_process = vec![BTreeSet::new(); processes.len()];
        for (process, of_process) in processes.into_iter().enumerate() {
            for (rank, member) in of_process.into_iter().enumerate() {
                members[member] = MemberLoad { copies: 0, rank, process, member };
                by_process[process].insert(members[member]);
            }
        }
        let least_loaded = by_process.iter().filter_map(BTreeSet::first).copied().collect();
        Self { members, by_process, least_loaded, share: 0, spare_copies: 0 }
    }

    /// Sets the number of copies that the members will have in all, including those that they already have.
    pub fn expect_total(&mut self, total: usize) {
        self.share = total / self.members.len();
        let above_share = self.members.iter().filter(|load| load.copies > self.share).count();
        self.spare_copies = (total % self.members.len()).saturating_sub(above_share);
    }

    pub fn process_count(&self) -> usize {
        self.by_process.len()
    }

    pub fn process_of(&self, member: usize) -> usize {
        self.members[member].process
    }

    pub fn has_room(&self, member: usize) -> bool {
        let copies = self.members[member].copies;
        copies < self.share || (copies == self.share && self.spare_copies > 0)
    }

    /// `member` if it has room, and otherwise another member of its process that has.
    pub fn member_with_room_beside(&self, member: usize) -> Option<usize> {
        let sibling = self.by_process[self.process_of(member)].first()?.member;
        [member, sibling].into_iter().find(|&candidate| self.has_room(candidate))
    }

    /// The least loaded member of each process, in order of load.
    pub fn least_loaded_per_process(&self) -> impl Iterator<Item = usize> {
        self.least_loaded.iter().map(|load| load.member)
    }

    pub fn add_copy(&mut self, member: usize) {
        let load = &mut self.members[member];
        let process = &mut self.by_process[load.process];
        if load.copies == self.share {
            self.spare_copies = self.spare_copies.saturating_sub(1);
        }
        if let Some(least) = process.first() {
            self.least_loaded.remove(least);
        }
        process.remove(load);
        load.copies += 1;
        process.insert(*load);
        self.least_loaded.extend(process.first());
    }
}
