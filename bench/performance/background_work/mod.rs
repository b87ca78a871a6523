//! Measures how Floodmark's bulk work on one partition affects a steady producer on other partitions.
//!
//! Each round times the producer alone, and then from the start of the work to its end.

pub mod catch_up;
pub mod compaction;

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::steady_producer::AcknowledgementTimes;
use crate::figures::Better::Lower;
use crate::figures::Figures;
use crate::wait::wait_until;

/// Looking more often whether the work has ended would itself disturb the producer.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

async fn poll_until(what: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    wait_until(what, async || {
        sleep(POLL_INTERVAL).await;
        condition().await
    })
    .await
}

fn add_round(figures: &mut Figures, alone: &AcknowledgementTimes, beside_work: &AcknowledgementTimes) {
    let measured = [
        ("p99 alone, ms", alone.p99_ms),
        ("p99 beside the work, ms", beside_work.p99_ms),
        ("times the p99 alone", beside_work.p99_ms / alone.p99_ms),
        ("median alone, ms", alone.median_ms),
        ("median beside the work, ms", beside_work.median_ms),
        ("the work takes, s", beside_work.period.as_secs_f64()),
    ];
    for (figure, value) in measured {
        eprintln!("  {figure}: {value:.2}");
        figures.add(figure, Lower, value);
    }
}
