//! Builds the library that is preloaded into the nodes to observe their fsync calls. See `cluster/fsync_shim.rs`.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "cluster/sync_shim.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&env::var_os("OUT_DIR").expect("Cargo sets it")).join("sync_shim.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", SOURCE, "-o"]).arg(library);
    assert!(compiler.status().expect("a C compiler is needed, as cc").success(), "{SOURCE} does not build");
}
