//! Building the programs that a run starts.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use jepsen::process::output_of;

/// `package` starts at bench/.
pub fn go_program(package: &str) -> Result<PathBuf> {
    let program = built(&package.replace('/', "-"))?;
    output_of(Command::new("go").current_dir(source(package)).args(["build", "-o"]).arg(&program))?;
    Ok(program)
}

/// `path` starts at bench/.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn built(path: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("this program is not in a target directory")?.join(path))
}
