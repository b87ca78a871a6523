//! Builds the commands that run Apache Kafka's broker and tools.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use jepsen::process::output_of;
use jepsen::programs::{connect_class_path, kafka_class_path};

/// The heap and garbage collector flags that Kafka's start script gives a broker.
const BROKER_FLAGS: &str = "-Xms1G -Xmx1G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
/// The heap and garbage collector flags that Kafka's start script gives MirrorMaker.
const MIRROR_MAKER_FLAGS: &str = "-Xms256M -Xmx2G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
const CLUSTER_ID: &str = "Zmxvb2RtYXJrLWJlbmNoAA";

pub struct Java {
    class_path: String,
}

impl Java {
    /// Finds Kafka's jars, which Maven downloads on first use.
    pub fn with_kafka() -> Result<Self> {
        Ok(Self { class_path: kafka_class_path()? })
    }

    pub fn broker(&self, settings: &Path) -> Command {
        let mut command = self.command(BROKER_FLAGS, "kafka.Kafka");
        command.arg(settings);
        command
    }

    pub fn mirror_maker(settings: &Path) -> Result<Command> {
        let java = Self { class_path: connect_class_path()? };
        let mut command = java.command(MIRROR_MAKER_FLAGS, "org.apache.kafka.connect.mirror.MirrorMaker");
        command.arg(settings);
        Ok(command)
    }

    /// Formats a node's storage, as Kafka requires before the first start.
    pub fn format(&self, settings: &Path) -> Result<()> {
        output_of(self.tool("kafka.tools.StorageTool").args(["format", "-t", CLUSTER_ID, "-c"]).arg(settings))?;
        Ok(())
    }

    /// A command that runs `class` with Kafka on its class path. `class` may also be the path of a Java source file.
    pub fn tool(&self, class: &str) -> Command {
        self.command("-Xmx512M", class)
    }

    fn command(&self, flags: &str, class: &str) -> Command {
        let mut command = Command::new("java");
        command.args(flags.split_whitespace()).args([
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            &self.class_path,
            class,
        ]);
        command
    }
}
