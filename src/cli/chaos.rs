//! `floodmark chaos`: injects faults into a running `floodmark cluster`, through its controls.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use floodmark_testing::{AppliedFault, ChaosStatus, ControlEndpoint, Fault, NodeState};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

use super::cluster::DEFAULT_DATA_DIR;
use super::output::{format_count, format_table, print, print_json};

/// The variables by which `floodmark cluster` tells its command where the controls are.
pub const URL_VARIABLE: &str = "FLOODMARK_CHAOS_URL";
pub const TOKEN_VARIABLE: &str = "FLOODMARK_CHAOS_TOKEN";

/// Break a cluster that `floodmark cluster` has started, and heal it. Each command returns once it is in effect.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark chaos kill leader:orders-0\n  floodmark chaos heal")]
pub struct ChaosCommand {
    #[command(subcommand)]
    action: ChaosAction,
    /// The cluster's data directory [default: the cluster that runs this command, or floodmark-data/cluster]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum ChaosAction {
    #[command(flatten)]
    Apply(Fault),
    /// Show the nodes, and the faults that are in effect.
    #[command(after_help = "Example:\n  floodmark chaos status")]
    Status,
    /// Print the link that opens the controls in a browser.
    #[command(after_help = "Example:\n  floodmark chaos console")]
    Console,
}

impl ChaosCommand {
    pub fn run(self) -> Result<()> {
        let controls = Controls::new(self.find_endpoint()?);
        match &self.action {
            ChaosAction::Apply(fault) => {
                let applied = controls.apply(fault)?;
                if self.json { print_json(&applied) } else { print(applied.description) }
            }
            ChaosAction::Status => {
                let status = controls.status()?;
                if self.json { print_json(&status) } else { print(format_status(&status)) }
            }
            ChaosAction::Console => {
                // A cluster that was killed has left its file behind.
                controls.status()?;
                let url = controls.endpoint.page_url();
                if self.json { print_json(&json!({ "url": url })) } else { print(url) }
            }
        }
    }

    fn find_endpoint(&self) -> Result<ControlEndpoint> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        match (&self.data_dir, variable(URL_VARIABLE)) {
            (Some(data_dir), _) => ControlEndpoint::load(data_dir),
            (None, Some(url)) => {
                let token = variable(TOKEN_VARIABLE);
                let token = token.with_context(|| format!("${URL_VARIABLE} is set, and ${TOKEN_VARIABLE} is not"))?;
                Ok(ControlEndpoint { url, token })
            }
            (None, None) => ControlEndpoint::load(DEFAULT_DATA_DIR.as_ref()),
        }
    }
}

/// An HTTP client for one cluster's controls.
struct Controls {
    endpoint: ControlEndpoint,
    agent: Agent,
}

impl Controls {
    fn new(endpoint: ControlEndpoint) -> Self {
        // A proxy from the environment would be given the token.
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0).build().into();
        Self { endpoint, agent }
    }

    fn apply(&self, fault: &Fault) -> Result<AppliedFault> {
        let request = self.agent.post(format!("{}/faults", self.endpoint.url));
        self.read(request.header("Authorization", self.authorization()).send(serde_json::to_string(fault)?))
    }

    fn status(&self) -> Result<ChaosStatus> {
        let request = self.agent.get(format!("{}/status", self.endpoint.url));
        self.read(request.header("Authorization", self.authorization()).call())
    }

    fn authorization(&self) -> String {
        format!("Bearer {}", self.endpoint.token)
    }

    fn read<T: DeserializeOwned>(&self, response: Result<Response<Body>, ureq::Error>) -> Result<T> {
        let no_cluster = || format!("no `floodmark cluster` answers at {}", self.endpoint.url);
        let mut response = response.with_context(no_cluster)?;
        let body = response.body_mut().read_to_string().with_context(no_cluster)?;
        if response.status().is_success() {
            return serde_json::from_str(&body).with_context(no_cluster);
        }
        let failure: Value = serde_json::from_str(&body).unwrap_or_default();
        match failure["error"].as_str() {
            Some(problem) => bail!("{problem}"),
            None => bail!("{} answers {}", self.endpoint.url, response.status()),
        }
    }
}

fn format_status(status: &ChaosStatus) -> String {
    let rows = status.nodes.iter().map(|node| {
        let is_controller = status.controller == Some(node.id) && node.state != NodeState::Down;
        let role = if is_controller { "controller" } else { "" };
        [node.id.to_string(), node.address.clone(), role.to_owned(), node.describe()]
    });
    let mut lines = vec![format_table(["NODE", "ADDRESS", "ROLE", "STATE"], rows)];
    for link in &status.links {
        let cut = link.is_cut.then(|| "cut".to_owned());
        let delay = (link.delay_ms > 0).then(|| format!("delayed by {} ms", link.delay_ms));
        let fault = Vec::from_iter(cut.into_iter().chain(delay)).join(", ");
        lines.push(format!("link {} -> {}: {fault}", link.from, link.to));
    }
    for rule in &status.requests {
        lines.push(format!("{}: {} so far", rule.description, format_count(rule.hits as usize, "hit")));
    }
    lines.join("\n")
}
