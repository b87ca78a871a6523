//! Building the programs that a run starts.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::output_of;

/// The `given` program, or else a release build.
pub fn floodmark(given: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(path) = given {
        return path.canonicalize().with_context(|| format!("cannot use {}", path.display()));
    }
    let status = Command::new(env!("CARGO"))
        .current_dir(source(".."))
        .args(["build", "--release", "--locked", "-p", "floodmark"])
        .status()?;
    ensure!(status.success(), "Floodmark does not build");
    built("release/floodmark")
}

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
