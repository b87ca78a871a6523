//! Builds or downloads the broker under test, Floodmark or Kafka, and makes the commands that start its nodes.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::process::output_of;
use crate::setup::System;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Up to five JVMs share a machine and restart often, so they get a small heap and only the quick JIT compiler.
const JAVA_FLAGS: &str = "-Xmx512M -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData \
    -Dorg.slf4j.simpleLogger.showDateTime=true";
const KAFKA_CLUSTER_ID: &str = "amVwc2VuLWthZmthLXJ1bg";

/// Where to find the broker under test.
#[derive(Clone, Serialize, Deserialize)]
pub enum BrokerProgram {
    Floodmark(PathBuf),
    Kafka { class_path: String },
}

impl BrokerProgram {
    /// Builds Floodmark, unless `binary` names a build of it, or downloads Kafka.
    pub fn prepare(system: System, binary: Option<&Path>) -> Result<Self> {
        match system {
            System::Floodmark => floodmark(binary).map(Self::Floodmark),
            System::Kafka => {
                ensure!(
                    binary.is_none(),
                    "--binary names a Floodmark program, so it cannot be used with --system kafka"
                );
                Ok(Self::Kafka { class_path: kafka_class_path()? })
            }
        }
    }

    /// Formats an empty data directory with Kafka's storage tool. Floodmark needs no such step.
    pub(crate) fn format_storage(&self, settings: &Path) -> Result<()> {
        let Self::Kafka { class_path } = self else { return Ok(()) };
        let mut tool = java_command(class_path, "kafka.tools.StorageTool");
        output_of(tool.args(["format", "-t", KAFKA_CLUSTER_ID, "-c"]).arg(settings))?;
        Ok(())
    }

    /// The command that runs a node with the properties file `settings`.
    pub(crate) fn node_command(&self, settings: &Path) -> Command {
        let mut command = match self {
            Self::Floodmark(program) => Command::new(program),
            Self::Kafka { class_path } => java_command(class_path, "kafka.Kafka"),
        };
        if matches!(self, Self::Floodmark(_)) {
            command.arg("serve");
        }
        command.arg(settings);
        command
    }
}

/// Returns the path of the `given` program after checking that it runs, or else builds this checkout.
pub fn floodmark(given: Option<&Path>) -> Result<PathBuf> {
    let Some(path) = given else { return build_floodmark() };
    let path = path.canonicalize().with_context(|| format!("cannot use {}", path.display()))?;
    output_of(Command::new(&path).arg("--version"))?;
    Ok(path)
}

/// Returns Kafka's Java class path. The first call downloads Kafka.
pub fn kafka_class_path() -> Result<String> {
    class_path("pom")
}

/// Returns the class path of Kafka Connect with MirrorMaker 2. The first call downloads them.
pub fn connect_class_path() -> Result<String> {
    class_path("connect")
}

fn class_path(project: &str) -> Result<String> {
    let mut download = Command::new(Path::new(CHECKOUT).join("tests/clients/kafka/classpath"));
    let class_path = output_of(Command::new("java").arg("-version"))
        .and_then(|_| output_of(download.arg(project).stderr(Stdio::inherit())))
        .context("Kafka needs Java 17 or later, and Maven")?;
    Ok(class_path.trim().to_owned())
}

fn build_floodmark() -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Artifact {
        executable: PathBuf,
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--profile", own_profile(), "--locked", "-p", "floodmark"]);
    cargo.arg("--message-format=json-render-diagnostics");
    // `cargo run` has set these variables to describe this program. Some build scripts watch them, so passing them on
    // would make Cargo compile most of the broker again.
    let describes_this_program =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR";
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(describes_this_program) {
            cargo.env_remove(name);
        }
    }
    let messages =
        output_of(cargo.current_dir(CHECKOUT).stderr(Stdio::inherit())).context("Floodmark does not build")?;
    let artifact = messages.lines().rev().find_map(|message| serde_json::from_str::<Artifact>(message).ok());
    Ok(artifact.context("Cargo built no program")?.executable)
}

/// The Cargo profile to build the broker with: `dist` if this program was built with that, and otherwise `release`.
pub(crate) fn own_profile() -> &'static str {
    // Cargo tells a program its profile only through this path, which is `<profile>/build/<package>/out`.
    let profile_directory = Path::new(env!("OUT_DIR")).ancestors().nth(3);
    if profile_directory.is_some_and(|directory| directory.ends_with("dist")) { "dist" } else { "release" }
}

fn java_command(class_path: &str, class: &str) -> Command {
    let mut command = Command::new("java");
    command.args(JAVA_FLAGS.split_whitespace()).args(["-cp", class_path, class]);
    command
}
