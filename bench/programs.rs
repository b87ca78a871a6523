//! Finds and builds the helper programs that the benchmarks start.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use jepsen::process::output_of;

/// Builds a Go package into Cargo's target directory, and returns the program's path. `package` is relative to
/// `bench/`.
pub fn go_program(package: &str) -> Result<PathBuf> {
    let program = path_in_target_directory(&package.replace('/', "-"))?;
    output_of(Command::new("go").current_dir(source_path(package)).args(["build", "-o"]).arg(&program))?;
    Ok(program)
}

/// Builds a C file into a shared library in Cargo's target directory, and returns the library's path. `source` is
/// relative to `bench/`, and `definition` is a macro in the form `NAME=VALUE`.
pub fn c_library(source: &str, definition: &str) -> Result<PathBuf> {
    let library = path_in_target_directory(&source.replace('/', "-"))?.with_extension("so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-O2", "-Wall", "-D", definition]).arg(source_path(source));
    output_of(compiler.arg("-o").arg(&library))?;
    Ok(library)
}

/// The absolute form of a path that is relative to `bench/`.
pub fn source_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn path_in_target_directory(path: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("this program is not in a target directory")?.join(path))
}
