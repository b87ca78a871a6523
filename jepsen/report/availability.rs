//! What each fault cost librdkafka's producers.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};

use crate::checker::ParsedHistory;
use crate::history::{HistoryEntry, Micros, seconds};
use crate::nemesis::{Fault, InjectedFault};

pub struct FaultCost<'a> {
    pub injected: &'a HistoryEntry<InjectedFault>,
    /// Whether its round had no other fault.
    pub is_alone: bool,
    /// The writes that were acknowledged while it lasted.
    pub acknowledged: usize,
    /// The longest that one partition went without an acknowledgement, from the fault until the next round. It leaves
    /// out partitions that had too few replicas on the majority's side.
    pub longest_gap: Option<Micros>,
}

pub fn fault_costs(case: &ParsedHistory) -> Vec<FaultCost<'_>> {
    let mut times = BTreeMap::<&String, Vec<Micros>>::new();
    for sent in case.acknowledged().filter(|sent| sent.via.is_none()) {
        times.entry(&sent.partition).or_default().push(sent.at);
    }
    let cost = |blow| -> FaultCost<'_> {
        let blow: &HistoryEntry<InjectedFault> = blow;
        let settled = case.settled_after(blow.began_us);
        let next_round =
            case.faults.iter().map(|next| next.began_us).find(|began| settled.is_some_and(|at| *began > at));
        let side = if blow.majority.is_empty() { Vec::from_iter(case.setup.node_ids()) } else { blow.majority.clone() };
        let pairs =
            case.servable_by(&side).filter_map(|partition| times.get(partition)).flat_map(|times| times.windows(2));
        let gaps = pairs.filter(|pair| pair[1] > blow.began_us && next_round.is_none_or(|next| pair[0] < next));
        FaultCost {
            injected: blow,
            is_alone: case.faults.iter().filter(|other| case.share_a_round(blow, other)).count() == 1,
            acknowledged: times.values().flatten().filter(|at| (blow.began_us..blow.ended_us).contains(at)).count(),
            // A gap that runs on into the next round is that round's to answer for.
            longest_gap: gaps
                .map(|pair| pair[1].min(next_round.unwrap_or(Micros::MAX)) - pair[0].max(blow.began_us))
                .max(),
        }
    };
    case.faults.iter().map(cost).collect()
}

/// The longest gaps of the faults that came alone, over many runs.
#[derive(Default)]
pub struct Availability(BTreeMap<(Fault, String), Vec<Micros>>);

impl Availability {
    pub fn add(&mut self, case: &ParsedHistory) {
        for FaultCost { injected: blow, longest_gap, .. } in fault_costs(case).into_iter().filter(|cost| cost.is_alone)
        {
            let gaps = self.0.entry((blow.fault, case.setup.system.to_string())).or_default();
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
        table.column_iter_mut().skip(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        if table.is_empty() { Ok(()) } else { write!(formatter, "{table}\n\n") }
    }
}
