//! A real (not simulated) node with a planted bug, used to show that the chaos tests in `jepsen` catch that bug.
//!
//! Usage: `BUG=DropsMarkers planted-node serve FILE`.

#![allow(clippy::disallowed_methods, reason = "this runs on the real machine")]

use std::error::Error;

use floodmark_broker::{Node, NodeOptions};
use floodmark_bugs::Bug;
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::PlantedBugs;
use floodmark_host::os::Runtimes;
use floodmark_raft::SledStore;

const BUGS: [Bug; 6] = [
    Bug::SkipsVerification,
    Bug::MissesLaterAborts,
    Bug::DropsMarkers,
    Bug::DeliversAbortedRecords,
    Bug::IgnoresRenewals,
    Bug::ConfirmsBeforeStoring,
];

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::var("BUG").unwrap_or_default();
    let bug = BUGS.into_iter().find(|bug| format!("{bug:?}") == name).ok_or(format!("BUG must be one of {BUGS:?}"))?;
    let Some(file) = std::env::args().nth(2) else { return Ok(()) };
    let config = NodeConfig::new(&Properties::parse(&std::fs::read(&file)?, &file)?)?;
    Runtimes::start()?.with_bugs(PlantedBugs::default().with(bug)).run(async |host| {
        let options = NodeOptions::new(host, config, Box::new(SledStore::open));
        Ok(Node::new(options)?.run(Box::new(drop), Box::pin(std::future::pending())).await?)
    })
}
