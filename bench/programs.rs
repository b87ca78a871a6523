//! Building the programs that a run starts.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use jepsen::process::output_of;

pub fn franz_go_producer() -> Result<PathBuf> {
    let program = built("franz-go-producer")?;
    let module = source("failover/producers/franz-go");
    output_of(Command::new("go").current_dir(module).args(["build", "-o"]).arg(&program))?;
    Ok(program)
}

/// `path` starts at bench/.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn built(path: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("this program is not in a target directory")?.join(path))
}
