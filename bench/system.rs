//! The two systems that are measured, and how a node of each is started.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::java::Java;

#[derive(Clone, Copy)]
pub enum System<'a> {
    /// Holds the path of the `floodmark` binary.
    Floodmark(&'a Path),
    Kafka(&'a Java),
}

impl System<'_> {
    /// Prepares an empty data directory, if the system needs that.
    pub fn format(self, settings: &Path) -> Result<()> {
        match self {
            Self::Floodmark(_) => Ok(()),
            Self::Kafka(java) => java.format(settings),
        }
    }

    pub fn node_command(self, settings: &Path) -> Command {
        match self {
            Self::Floodmark(program) => {
                let mut command = Command::new(program);
                command.arg("serve").arg(settings);
                command
            }
            Self::Kafka(java) => java.broker(settings),
        }
    }
}

impl fmt::Display for System<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Floodmark(_) => "Floodmark",
            Self::Kafka(_) => "Kafka",
        })
    }
}
