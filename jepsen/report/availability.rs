//! Measures how long each fault kept librdkafka's producers from getting acknowledgements.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};

use crate::checker::ParsedHistory;
use crate::history::{HistoryEntry, Micros, seconds};
use crate::nemesis::{Fault, InjectedFault};

/// The effect of one fault on the producers.
pub struct FaultCost<'a> {
    pub injected: &'a HistoryEntry<InjectedFault>,
    /// Whether the fault was the only one of its round.
    pub is_alone: bool,
    /// How many writes were acknowledged while the fault lasted.
    pub acknowledged: usize,
    /// The longest time that one partition went without an acknowledgement, between the start of the fault and the next
    /// round. Partitions with too few replicas on the majority's side are left out.
    pub longest_gap: Option<Micros>,
}

pub fn fault_costs(parsed: &ParsedHistory) -> Vec<FaultCost<'_>> {
    // A send with `via` is a probe's, which says nothing of what a real client experiences.
    let mut acknowledgement_times = BTreeMap::<&String, Vec<Micros>>::new();
    for sent in parsed.acknowledged().filter(|sent| sent.via.is_none()) {
        acknowledgement_times.entry(&sent.partition).or_default().push(sent.at);
    }
    let cost = |injected| -> FaultCost<'_> {
        let injected: &HistoryEntry<InjectedFault> = injected;
        let settled = parsed.settled_after(injected.began_us);
        let next_round =
            parsed.faults.iter().map(|next| next.began_us).find(|began| settled.is_some_and(|at| *began > at));
        let side = if injected.majority.is_empty() {
            Vec::from_iter(parsed.setup.node_ids())
        } else {
            injected.majority.clone()
        };
        let pairs = parsed
            .servable_by(&side)
            .filter_map(|partition| acknowledgement_times.get(partition))
            .flat_map(|times| times.windows(2));
        let gaps = pairs.filter(|pair| pair[1] > injected.began_us && next_round.is_none_or(|next| pair[0] < next));
        FaultCost {
            injected,
            is_alone: parsed.faults.iter().filter(|other| parsed.share_a_round(injected, other)).count() == 1,
            acknowledged: acknowledgement_times
                .values()
                .flatten()
                .filter(|at| (injected.began_us..injected.ended_us).contains(at))
                .count(),
            // The part of a gap that lies in the next round counts against that round.
            longest_gap: gaps
                .map(|pair| pair[1].min(next_round.unwrap_or(Micros::MAX)) - pair[0].max(injected.began_us))
                .max(),
        }
    };
    parsed.faults.iter().map(cost).collect()
}

/// The longest gap of each fault that was alone in its round, by fault and system, collected over many runs.
#[derive(Default)]
pub struct Availability(BTreeMap<(Fault, String), Vec<Micros>>);

impl Availability {
    pub fn add(&mut self, parsed: &ParsedHistory) {
        for FaultCost { injected, longest_gap, .. } in fault_costs(parsed).into_iter().filter(|cost| cost.is_alone) {
            let gaps = self.0.entry((injected.fault, parsed.setup.system.to_string())).or_default();
            gaps.extend(longest_gap);
            gaps.sort();
        }
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header([
            "Fault",
            "System",
            "Times",
            "Median gap, s",
            "Worst gap, s",
        ]);
        for ((fault, system), gaps) in self.0.iter().filter(|(_, gaps)| !gaps.is_empty()) {
            let [median, worst] = [gaps.len() / 2, gaps.len() - 1].map(|at| format!("{:.2}", seconds(gaps[at])));
            table.add_row([fault.to_string(), system.clone(), gaps.len().to_string(), median, worst]);
        }
        for column in table.column_iter_mut().skip(2) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        if table.is_empty() { Ok(()) } else { write!(formatter, "{table}\n\n") }
    }
}
