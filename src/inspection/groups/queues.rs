//! The queues of a share group: what waits in each partition, who holds what, and what has failed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use floodmark_coordinator::AssignedMember;
use floodmark_share::QueueReport;
use serde::{Deserialize, Serialize};

use super::lag::GroupLag;
use super::log_bounds::LogBounds;
use super::{GroupPosition, MemberName};
use crate::AuthorizedView;

/// A share group's queue in one partition. `floodmark groups --json` prints it in its serialized form.
///
/// A figure is `None` if the partition's leader has not responded. The lag and `waiting` are also `None` until a
/// consumer has first fetched from the partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct QueueView {
    /// How many offsets are still to be delivered, including those in `backing_off` and `behind_key`.
    pub waiting: Option<i64>,
    pub backing_off: Option<i64>,
    /// How many records wait for an earlier one with their key, of those that the leader has read so far.
    pub behind_key: Option<i64>,
    pub in_flight: Option<i64>,
    /// Who holds the records in flight, with the most records first. Empty if the members are hidden from the caller.
    pub holders: Vec<RecordHolder>,
    /// The deliveries that were not their record's first. This and `dead` count from the last reset.
    pub redelivered: u64,
    /// The records that were rejected, or that have run out of attempts.
    pub dead: u64,
    /// The dead records that are not yet in the dead-letter topic.
    pub unwritten_dead_letters: i64,
    /// Why writing those has failed, as a clause that follows "dead letters wait".
    pub dead_letter_problem: Option<String>,
}

/// A share consumer with the number of records that it holds in one partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordHolder {
    /// The client id and the host are empty for a consumer that is not a member any more, but still has its session.
    pub member: MemberName,
    pub records: i64,
}

impl QueueView {
    /// How many offsets the group has yet to finish.
    pub fn lag(&self) -> Option<i64> {
        Some(self.waiting? + self.in_flight? + self.unwritten_dead_letters)
    }

    /// The waiting records that could not be delivered at once, each count with its state in words.
    pub fn waiting_parts(&self) -> Vec<(i64, &'static str)> {
        let parts = [(self.backing_off, "backing off"), (self.behind_key, "behind their key")];
        parts.into_iter().filter_map(|(count, state)| Some((count.filter(|&count| count > 0)?, state))).collect()
    }

    /// Like [`Self::waiting_parts`], for the dead records that are not finished.
    pub fn dead_parts(&self) -> Vec<(i64, &'static str)> {
        Vec::from_iter((self.unwritten_dead_letters > 0).then_some((self.unwritten_dead_letters, "not written yet")))
    }
}

impl AuthorizedView {
    /// The queues of a share group that this broker coordinates, as its leaders report them.
    pub(super) async fn fetch_queue_reports(&self, group: &str) -> Vec<QueueReport> {
        match self.inspector.broker.get() {
            Some(broker) => broker.shares.peek(group).await,
            None => Vec::new(),
        }
    }

    /// Gives a share group a position for each queue in a topic that the caller may describe.
    pub(super) fn set_queue_positions(&self, group: &mut GroupLag, reports: Vec<QueueReport>) {
        let visible_members = (!group.are_members_hidden)
            .then(|| BTreeMap::from_iter(group.members.iter().map(|member| (&*member.identity.member_id, member))));
        let to_position = |report: QueueReport| {
            let topic = self.image.topic(report.partition.topic).filter(|topic| self.may_describe_topic(topic))?;
            let leader = report.leader.as_ref();
            Some(GroupPosition {
                topic: topic.name.clone(),
                partition: report.partition,
                committed: report.start_offset,
                log: leader.map(|leader| LogBounds { start: leader.log_start, high_watermark: leader.high_watermark }),
                lag_ms: None,
                owner: None,
                queue: Some(Box::new(self.queue_view(&report, visible_members.as_ref()))),
            })
        };
        group.positions = reports.into_iter().filter_map(to_position).collect();
        group.sort_positions();
    }

    fn queue_view(&self, report: &QueueReport, visible_members: Option<&BTreeMap<&str, &AssignedMember>>) -> QueueView {
        let leader = report.leader.as_ref();
        let mut holders = Vec::new();
        if let Some((leader, members)) = leader.zip(visible_members) {
            for (id, &records) in &leader.in_flight {
                let member =
                    members.get(&**id).map_or_else(|| MemberName::new(id, "", ""), |member| MemberName::of(member));
                holders.push(RecordHolder { member, records });
            }
        }
        holders.sort_by_key(|holder| Reverse(holder.records));
        let problem = leader.and_then(|leader| leader.dead_letter_problem.as_ref());
        QueueView {
            waiting: report.waiting(),
            backing_off: leader.map(|leader| leader.backing_off),
            behind_key: leader.map(|leader| leader.behind_key),
            in_flight: report.in_flight(),
            holders,
            redelivered: report.totals.redelivered,
            dead: report.totals.dead,
            unwritten_dead_letters: report.unwritten_dead_letters,
            dead_letter_problem: problem.map(|problem| self.explain_dead_letter_problem(problem)),
        }
    }
}
