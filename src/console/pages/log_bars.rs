//! The logs of a partition's replicas, as bars on one scale.

use std::ops::Range;

use floodmark_inspection::{PartitionView, ReplicaView};
use floodmark_replication::LogOffsets;
use floodmark_wire::{LeaderEpoch, Offset};
use maud::{Markup, html};

use super::components::{Tone, chip};
use super::formatting::{format_bytes, format_number};

const EPOCH_COLOURS: i32 = 4;
/// The share of a bar that the name of an epoch needs.
const MIN_LABEL_WIDTH_PERCENT: f64 = 18.0;
const MIN_TAIL_OFFSETS: i64 = 20;

/// The offsets that the width of a bar stands for.
pub struct OffsetScale(Range<i64>);

impl OffsetScale {
    /// Its end is a round number, so that a growing log is seen to grow.
    pub fn whole(view: &PartitionView) -> Option<Self> {
        let (start, end) =
            (known_offsets(view).map(|log| log.start.0).min()?, known_offsets(view).map(|log| log.end.0).max()?);
        let step = round_up(end.saturating_sub(start) / 8);
        Some(Self(start..(end / step + 1).saturating_mul(step)))
    }

    /// Around where the logs differ, if that is too little of the whole to be seen there.
    pub fn tail(view: &PartitionView) -> Option<Self> {
        let (whole, end) = (Self::whole(view)?.0, known_offsets(view).map(|log| log.end.0).max()?);
        let agreed =
            known_offsets(view).map(|log| divergence_offset(view, log).unwrap_or(log.high_watermark).0).min()?;
        let span = round_up(end.saturating_sub(agreed).saturating_mul(2).max(MIN_TAIL_OFFSETS));
        let last = (end / (span / 4) + 1).saturating_mul(span / 4);
        (span < (whole.end - whole.start) / 4).then_some(Self(last - span..last))
    }

    fn percent(&self, offset: Offset) -> f64 {
        let Range { start, end } = self.0;
        100.0 * (offset.0.max(start).min(end) - start) as f64 / (end - start).max(1) as f64
    }

    fn rectangle(&self, class: &str, from: Offset, to: Offset) -> Markup {
        let (left, right) = (self.percent(from), self.percent(to));
        html! { rect class=(class) x=(format!("{left:.2}%")) width=(format!("{:.2}%", (right - left).max(0.0))) {} }
    }
}

pub fn chart(view: &PartitionView, scale: &OffsetScale) -> Markup {
    html! {
        div.logs {
            @for replica in &view.replicas {
                div.replica data-broker=(replica.broker) {
                    div.name { strong { "Broker " (replica.broker) } (role_chip(view, replica)) }
                    (bar(view, replica, scale))
                    div.end { (log_end_label(view, replica)) }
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

/// Small enough for a row of a table.
pub fn miniature(view: &PartitionView) -> Markup {
    html! {
        @if let Some(scale) = OffsetScale::whole(view) {
            div.miniature { @for replica in &view.replicas { (bar(view, replica, &scale)) } }
        }
    }
}

fn bar(view: &PartitionView, replica: &ReplicaView, scale: &OffsetScale) -> Markup {
    let high_watermark = view.leader_offsets().map(|log| log.high_watermark);
    html! {
        svg.bar.stale[!replica.has_responded] role="img" aria-label={ "The log of broker " (replica.broker) } {
            rect.track width="100%" {}
            @if let Some(log) = &replica.offsets {
                g { @for (epoch, Range { start, end }) in epoch_ranges(log) {
                    (scale.rectangle(&format!("epoch e{}", epoch.0.rem_euclid(EPOCH_COLOURS)), start, end))
                } }
                (scale.rectangle("uncommitted", high_watermark.unwrap_or(log.high_watermark), log.end))
                (scale.rectangle("doomed", divergence_offset(view, log).unwrap_or(log.end), log.end))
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

fn role_chip(
    view: &PartitionView,
    &ReplicaView { broker, is_live, has_responded: has_answered, .. }: &ReplicaView,
) -> Markup {
    let is_in_sync = view.in_sync_replicas.contains(&broker);
    match () {
        () if !is_live && is_in_sync => chip(Tone::Warn, "in ISR, silent"),
        () if !is_live => chip(Tone::Bad, "down"),
        () if view.leader == Some(broker) => chip(Tone::Accent, "leader"),
        () if is_in_sync => chip(Tone::Good, "in ISR"),
        () if view.leader.is_none() || !has_answered => chip(Tone::Warn, "out of ISR"),
        () => chip(Tone::Warn, "catching up"),
    }
}

fn log_end_label(view: &PartitionView, replica: &ReplicaView) -> Markup {
    let Some(log) = &replica.offsets else { return html! { small { "unknown" } } };
    let behind = view.leader_offsets().map_or(0, |leaders| leaders.high_watermark - log.end);
    html! {
        strong { (format_number(log.end)) }
        small {
            @if !replica.has_responded { "as last seen" }
            @else if behind > 0 && !view.in_sync_replicas.contains(&replica.broker) { (format_number(behind)) " behind" }
            @else if log.bytes > 0 { (format_bytes(log.bytes)) }
        }
    }
}

fn known_offsets(view: &PartitionView) -> impl Iterator<Item = &LogOffsets> {
    view.replicas.iter().filter_map(|replica| replica.offsets.as_ref())
}

/// The first that is known also stands for all before it.
fn epoch_ranges(log: &LogOffsets) -> impl Iterator<Item = (LeaderEpoch, Range<Offset>)> {
    log.epochs.iter().enumerate().map(|(at, &(epoch, start))| {
        let end = log.epochs.get(at + 1).map_or(log.end, |&(_, next)| next);
        (epoch, if at == 0 { log.start } else { start.max(log.start) }..end)
    })
}

/// Where `log` goes on in an epoch that has ended sooner in the leader's.
fn divergence_offset(view: &PartitionView, log: &LogOffsets) -> Option<Offset> {
    let (leaders, &(last, _)) = (view.leader_offsets()?, log.epochs.last()?);
    let ends_at = leaders.epochs.iter().find(|&&(epoch, _)| epoch > last).map_or(leaders.end, |&(_, start)| start);
    (last < view.leader_epoch && ends_at < log.end).then_some(ends_at)
}

/// To 1, 2 or 5 times a power of ten.
fn round_up(amount: i64) -> i64 {
    let mut round = (0..=18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10i64.pow(power)));
    round.find(|&round| round >= amount).unwrap_or(i64::MAX)
}
