//! Draws the logs of a partition's replicas as horizontal bars on a common scale of offsets.

use std::ops::Range;

use floodmark_inspection::{PartitionView, ReplicaView};
use floodmark_replication::LogOffsets;
use floodmark_wire::{LeaderEpoch, Offset};
use maud::{Markup, html};

use super::components::{Tone, chip};
use super::formatting::{format_bytes, format_number, format_time};

/// How many colours the style sheet has for leader epochs.
const EPOCH_COLOURS: i32 = 4;
/// An epoch is labelled only if it covers at least this percentage of the bar.
const MIN_LABEL_WIDTH_PERCENT: f64 = 18.0;
/// The fewest offsets that the close-up of the logs' ends spans.
const MIN_TAIL_OFFSETS: i64 = 20;

/// The range of offsets that the width of a bar represents.
pub struct OffsetScale(Range<i64>);

impl OffsetScale {
    /// A scale that covers every replica's whole log. Its end is rounded up, so that a growing log visibly grows.
    /// Returns `None` if no replica's offsets are known.
    pub fn whole(partition: &PartitionView) -> Option<Self> {
        let start = known_offsets(partition).map(|log| log.start.0).min()?;
        let end = known_offsets(partition).map(|log| log.end.0).max()?;
        let step = round_up(end.saturating_sub(start) / 8);
        Some(Self(start..(end / step + 1).saturating_mul(step)))
    }

    /// A close-up of the ends of the logs, where the replicas differ. Returns `None` if that part is large enough to be
    /// seen on the whole scale.
    pub fn tail(partition: &PartitionView) -> Option<Self> {
        let whole = Self::whole(partition)?.0;
        let end = known_offsets(partition).map(|log| log.end.0).max()?;
        let agreed = known_offsets(partition)
            .map(|log| divergence_offset(partition, log).unwrap_or(log.high_watermark).0)
            .min()?;
        let span = round_up(end.saturating_sub(agreed).saturating_mul(2).max(MIN_TAIL_OFFSETS));
        let last = (end / (span / 4) + 1).saturating_mul(span / 4);
        (span < (whole.end - whole.start) / 4).then_some(Self(last - span..last))
    }

    /// The position of `offset` along the bar, clamped to between 0 and 100.
    fn percent(&self, offset: Offset) -> f64 {
        let Range { start, end } = self.0;
        100.0 * (offset.0.max(start).min(end) - start) as f64 / (end - start).max(1) as f64
    }

    fn rectangle(&self, class: &str, from: Offset, to: Offset) -> Markup {
        let left = self.percent(from);
        let right = self.percent(to);
        html! { rect class=(class) x=(format!("{left:.2}%")) width=(format!("{:.2}%", (right - left).max(0.0))) {} }
    }
}

/// One labelled bar for each replica, above an axis.
pub fn chart(partition: &PartitionView, scale: &OffsetScale) -> Markup {
    html! {
        div.logs {
            @for replica in &partition.replicas {
                div.replica data-broker=(replica.broker) {
                    div.name { strong { "Broker " (replica.broker) } (role_chip(partition, replica)) }
                    (bar(partition, replica, scale))
                    div.end { (log_end_label(partition, replica)) }
                }
            }
            div.axis { span { (format_number(scale.0.start)) } span { "offset" } span { (format_number(scale.0.end)) } }
        }
    }
}

pub fn legend() -> Markup {
    html! {
        ul.legend {
            @for (class, meaning) in [
                ("committed", "committed, a colour for each leader epoch"),
                ("uncommitted", "not yet committed"),
                ("doomed", "to be truncated"),
                ("mark", "high watermark"),
            ] {
                li { span class={ "key " (class) } {} (meaning) }
            }
        }
    }
}

/// The bars without labels, small enough for a row of a table.
pub fn miniature(partition: &PartitionView) -> Markup {
    html! {
        @if let Some(scale) = OffsetScale::whole(partition) {
            div.miniature { @for replica in &partition.replicas { (bar(partition, replica, &scale)) } }
        }
    }
}

fn bar(partition: &PartitionView, replica: &ReplicaView, scale: &OffsetScale) -> Markup {
    let high_watermark = partition.leader_offsets().map(|log| log.high_watermark);
    html! {
        svg.bar.stale[!replica.has_responded] role="img" aria-label={ "The log of broker " (replica.broker) } {
            rect.track width="100%" {}
            @if let Some(log) = &replica.offsets {
                g { @for (epoch, Range { start, end }) in epoch_ranges(log) {
                    (scale.rectangle(&format!("epoch e{}", epoch.0.rem_euclid(EPOCH_COLOURS)), start, end))
                } }
                (scale.rectangle("uncommitted", high_watermark.unwrap_or(log.high_watermark), log.end))
                (scale.rectangle("doomed", divergence_offset(partition, log).unwrap_or(log.end), log.end))
                g { @for (epoch, Range { start, end }) in epoch_ranges(log) {
                    @if scale.percent(end) - scale.percent(start) >= MIN_LABEL_WIDTH_PERCENT {
                        text x=(format!("{:.2}%", scale.percent(start))) dx="8" y="50%" { "epoch " (epoch) }
                    }
                } }
            }
            @if let Some(offset) = high_watermark { rect.mark x=(format!("{:.2}%", scale.percent(offset))) {} }
        }
    }
}

fn role_chip(partition: &PartitionView, &ReplicaView { broker, is_live, has_responded, .. }: &ReplicaView) -> Markup {
    let is_in_sync = partition.in_sync_replicas.contains(&broker);
    if !is_live && is_in_sync {
        chip(Tone::Warn, "in ISR, silent")
    } else if !is_live {
        chip(Tone::Bad, "down")
    } else if partition.leader == Some(broker) {
        chip(Tone::Accent, "leader")
    } else if is_in_sync {
        chip(Tone::Good, "in ISR")
    } else if partition.leader.is_none() || !has_responded {
        chip(Tone::Warn, "out of ISR")
    } else {
        chip(Tone::Warn, "catching up")
    }
}

/// The log end offset to the right of a bar, with the replica's lag or its size below.
fn log_end_label(partition: &PartitionView, replica: &ReplicaView) -> Markup {
    let Some(log) = &replica.offsets else { return html! { small { "unknown" } } };
    let behind = partition.leader_offsets().map_or(0, |leader_log| leader_log.high_watermark - log.end);
    html! {
        strong { (format_number(log.end)) }
        small {
            @if !replica.has_responded {
                "as last seen" @if let Some(at_ms) = replica.seen_at_ms { " at " (format_time(at_ms, "%T UTC")) }
            }
            @else if behind > 0 && !partition.in_sync_replicas.contains(&replica.broker) {
                (format_number(behind)) " behind"
            }
            @else if log.bytes > 0 { (format_bytes(log.bytes)) }
        }
    }
}

fn known_offsets(partition: &PartitionView) -> impl Iterator<Item = &LogOffsets> {
    partition.replicas.iter().filter_map(|replica| replica.offsets.as_ref())
}

/// The offsets of each leader epoch in `log`. A replica reports only its last few epochs, so the first of them is drawn
/// from the start of the log.
fn epoch_ranges(log: &LogOffsets) -> impl Iterator<Item = (LeaderEpoch, Range<Offset>)> {
    log.epochs.iter().enumerate().map(|(index, &(epoch, start))| {
        let start = if index == 0 { log.start } else { start.max(log.start) };
        let end = log.epochs.get(index + 1).map_or(log.end, |&(_, next)| next);
        (epoch, start..end)
    })
}

/// The offset from which `log` will be truncated, if it has records in an epoch past where that epoch ends in the
/// leader's log.
fn divergence_offset(partition: &PartitionView, log: &LogOffsets) -> Option<Offset> {
    let leader_log = partition.leader_offsets()?;
    let &(last_epoch, _) = log.epochs.last()?;
    let next_epoch = leader_log.epochs.iter().find(|&&(epoch, _)| epoch > last_epoch);
    let epoch_end = next_epoch.map_or(leader_log.end, |&(_, start)| start);
    (last_epoch < partition.leader_epoch && epoch_end < log.end).then_some(epoch_end)
}

/// Rounds up to 1, 2 or 5 times a power of ten.
fn round_up(amount: i64) -> i64 {
    let mut round = (0..=18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10i64.pow(power)));
    round.find(|&round| round >= amount).unwrap_or(i64::MAX)
}
