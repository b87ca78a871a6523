//! Describes for an operator why dead letters wait, as far as the operator may see the group.

use std::collections::BTreeMap;

use floodmark_security::{Operation, Resource};
use floodmark_share::DeadLetterProblem;
use floodmark_wire::{NodeId, printable};

use super::storage_findings::limit_findings;
use crate::time::format_span;
use crate::{AuthorizedView, HealthProblem, Inspector};

const KIND: &str = "dead_letters_waiting";

impl Inspector {
    /// One problem for each queue that this broker leads, and whose dead letters it has failed to write.
    pub(crate) fn dead_letter_problems(&self) -> Vec<DeadLetterProblem> {
        self.broker.get().map(|broker| broker.shares.dead_letter_problems()).unwrap_or_default()
    }
}

impl AuthorizedView {
    /// One finding for each group and reason on `broker`. The queues that the caller may not see are only counted.
    pub(crate) fn dead_letter_findings(&self, broker: NodeId, problems: &[DeadLetterProblem]) -> Vec<HealthProblem> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for problem in problems {
            let visible =
                self.may_see_queue_of(problem).then(|| (&problem.group, self.explain_dead_letter_problem(problem)));
            by_reason.entry(visible).or_default().push(problem);
        }
        let findings = by_reason.into_iter().map(|(visible, problems)| {
            let count: i64 = problems.iter().map(|problem| problem.count).sum();
            let (letters, have) = if count == 1 { ("dead letter", "has") } else { ("dead letters", "have") };
            let since_ms = problems.iter().map(|problem| problem.since_ms).min().unwrap_or_default();
            let waited =
                format!("{have} waited on broker {broker} for {}", format_span((self.now_ms() - since_ms).max(0)));
            let Some((group, explanation)) = visible else {
                let message = format!("{count} {letters} of groups or topics that you may not describe {waited}.");
                return HealthProblem::new(KIND, Some(broker), message);
            };
            let message = format!("{count} {letters} of the group {group:.300?} {waited} {explanation}.");
            let partitions = problems.iter().map(|problem| (problem.topic.to_string(), problem.partition.index));
            HealthProblem { partitions: partitions.collect(), ..HealthProblem::new(KIND, Some(broker), message) }
        });
        limit_findings(broker, findings)
    }

    pub(crate) fn may_see_queue_of(&self, problem: &DeadLetterProblem) -> bool {
        self.is_allowed(Operation::Describe, Resource::Group(&problem.group))
            && self.is_allowed(Operation::Describe, Resource::Topic(&problem.topic))
    }

    /// A clause that follows "dead letters wait". The full reason names the dead-letter topic and who has chosen it,
    /// which are settings of the group.
    pub(crate) fn explain_dead_letter_problem(&self, problem: &DeadLetterProblem) -> String {
        if self.is_allowed(Operation::DescribeConfigs, Resource::Group(&problem.group)) {
            printable(&format!("to go to {}, because {}", problem.dead_letter_topic, problem.reason))
        } else {
            format!("for the reason {} (the details need describe-configs on the group)", problem.obstacle.name())
        }
    }
}
