//! `floodmark format` and `floodmark random-uuid`, for scripts that were written around `kafka-storage.sh`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{Args, Subcommand};
use floodmark_broker::encode_bootstrap_users;
use floodmark_config::{NodeConfig, Properties, SaslMechanism, ScramHash, split_list};
use floodmark_host::{Host, os};
use floodmark_security::sasl::ScramCredential;
use floodmark_security::sasl::scram::{ITERATIONS, SaltedPassword};
use floodmark_storage::formatted::BOOTSTRAP_FILE;
use floodmark_wire::ClusterId;

use super::node_config::NodeConfigArgs;
use super::output::{print, print_stderr};

const IDENTITY_FILE: &str = "meta.properties";

#[derive(Subcommand)]
pub enum StorageCommand {
    Format(FormatCommand),
    /// Print a new id for a cluster.
    #[command(after_help = "Example:\n  floodmark random-uuid")]
    RandomUuid,
}

/// Prepare a node's directories, as kafka-storage.sh does. A node needs no such step.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark format -t MkU3OEVBNTcwNTJENDM2Qk -c server.properties --ignore-formatted"
)]
pub struct FormatCommand {
    /// The node's properties file
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// The id of the cluster
    #[arg(long, short = 't', value_name = "ID", allow_hyphen_values = true)]
    cluster_id: String,
    /// A user that the new cluster begins with, as SCRAM-SHA-256=[name=alice,password=secret]. May be repeated
    #[arg(long, short = 'S', value_name = "USER")]
    add_scram: Vec<String>,
    /// Leave the directories that are formatted already, instead of failing
    #[arg(long, short = 'g')]
    ignore_formatted: bool,
    /// No effect: the properties file names the initial voters
    #[arg(long, short)]
    standalone: bool,
    /// No effect: the properties file names the initial voters
    #[arg(long, short = 'N')]
    no_initial_controllers: bool,
    /// The initial voters, which the properties file must name too
    #[arg(long, short = 'I', value_name = "VOTERS")]
    initial_controllers: Option<String>,
    /// No effect: each of Kafka's features has one level
    #[arg(long, short, value_name = "VERSION")]
    release_version: Option<String>,
    /// No effect: each of Kafka's features has one level
    #[arg(long, short, value_name = "NAME=LEVEL")]
    feature: Vec<String>,
}

impl StorageCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Format(format) => format.run(&os::current()),
            Self::RandomUuid => print(ClusterId::random(&os::current())),
        }
    }
}

impl FormatCommand {
    fn run(self, host: &Host) -> Result<()> {
        let id = self.cluster_id.trim();
        ensure!(!id.is_empty() && !id.contains(char::is_control), "{id:?} is not a cluster id");
        let config = NodeConfigArgs::of_file(self.config.clone()).read_config()?;
        self.check_voters(&config)?;
        let users = self.add_scram.iter().map(|text| parse_user(host, text)).collect::<Result<Vec<_>>>()?;
        let mut directories = if config.roles.broker { config.log_dirs.clone() } else { Vec::new() };
        if config.roles.controller && !directories.contains(&config.metadata_dir) {
            directories.push(config.metadata_dir.clone());
        }
        let mut unformatted = Vec::new();
        for directory in directories {
            if self.is_formatted(&directory)? {
                ensure!(
                    self.ignore_formatted,
                    "{} is formatted already; give --ignore-formatted to leave it",
                    directory.display()
                );
            } else {
                unformatted.push(directory);
            }
        }
        self.note_flags_without_effect(&config);
        if unformatted.is_empty() {
            return print("All of the directories are formatted already.");
        }

        let mut identity = Properties::default();
        identity.set("version", "1", "");
        identity.set("cluster.id", id, "");
        if let Some(node_id) = config.node_id {
            identity.set("node.id", &node_id.to_string(), "");
        }
        for directory in unformatted {
            fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
            if directory == config.metadata_dir && !users.is_empty() {
                write_file(&directory.join(BOOTSTRAP_FILE), &encode_bootstrap_users(&users), 0o640)?;
            }
            write_file(&directory.join(IDENTITY_FILE), identity.to_file_text().as_bytes(), 0o644)?;
            print(format_args!("Formatted {} for cluster {id}.", directory.display()))?;
        }
        Ok(())
    }

    /// Fails if the nodes would form another quorum than `--initial-controllers` asks for, or one each. The addresses
    /// are not compared, since a host can have several names.
    fn check_voters(&self, config: &NodeConfig) -> Result<()> {
        let Some(voters) = &self.initial_controllers else { return Ok(()) };
        let wanted = split_list(voters).count();
        let named = config.initial_voters.len().max(1);
        ensure!(
            wanted == named,
            "--initial-controllers names {wanted} voters, but {} would form a quorum of {named}; list exactly the \
             initial voters in its controller.quorum.bootstrap.servers",
            self.config.display()
        );
        Ok(())
    }

    /// Fails if the directory belongs to another cluster.
    fn is_formatted(&self, directory: &Path) -> Result<bool> {
        let file = directory.join(IDENTITY_FILE);
        if !file.exists() {
            // A node restores a lost `meta.properties` from its copy.
            return Ok(file.with_extension("properties.copy").exists());
        }
        let identity = Properties::read(&file)?;
        match identity.get("cluster.id") {
            Some(found) if ClusterId::from_name(found) != ClusterId::from_name(self.cluster_id.trim()) => {
                bail!("{} belongs to cluster {found}, not to {}", directory.display(), self.cluster_id)
            }
            _ => Ok(true),
        }
    }

    fn note_flags_without_effect(&self, config: &NodeConfig) {
        let voter_count = config.initial_voters.len();
        if voter_count > 1 && self.standalone {
            print_stderr(format_args!(
                "note: the cluster forms once all {voter_count} voters that the properties file names have started"
            ));
        }
        if self.release_version.is_some() || !self.feature.is_empty() {
            print_stderr(format_args!("note: --release-version and --feature have no effect in Floodmark"));
        }
    }
}

/// Writes a file under another name first, so that it is never found half written.
fn write_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let temporary = path.with_added_extension("new");
    let write = || {
        let mut file = fs::OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Parses the value of `--add-scram`. No error quotes it, since it holds a password.
fn parse_user(host: &Host, text: &str) -> Result<(String, ScramHash, ScramCredential)> {
    const EXPECTED: &str =
        "--add-scram must be SCRAM-SHA-256=[name=NAME,password=PASSWORD], or the same for SCRAM-SHA-512";
    let (mechanism, fields) = text.trim().strip_suffix(']').and_then(|text| text.split_once("=[")).context(EXPECTED)?;
    let Some(SaslMechanism::Scram(hash)) = SaslMechanism::from_name(mechanism) else { bail!(EXPECTED) };
    let fields = fields
        .split(',')
        .map(|field| field.split_once('=').map(|(name, value)| (name.trim(), value.trim_matches('"'))));
    let mut fields = fields.collect::<Option<std::collections::BTreeMap<_, _>>>().context(EXPECTED)?;
    let decode =
        |text: &str| BASE64_STANDARD.decode(text).context("a salt or a salted password in --add-scram is not base64");
    let name = fields.remove("name").filter(|name| !name.is_empty()).context(EXPECTED)?;
    let iterations = fields.remove("iterations").map_or(Ok(*ITERATIONS.start()), str::parse).ok();
    let iterations = iterations.filter(|count| ITERATIONS.contains(count));
    let iterations =
        iterations.with_context(|| format!("the iterations in --add-scram must be within {ITERATIONS:?}"))?;
    let salted = match (
        fields.remove("password"),
        fields.remove("saltedpassword"),
        fields.remove("salt").map(decode).transpose()?,
    ) {
        (Some(password), None, salt) => {
            let salt = salt.unwrap_or_else(|| host.random_u128().to_be_bytes().into());
            SaltedPassword::new(hash, &password.into(), salt, iterations)
        }
        (None, Some(key), Some(salt)) => SaltedPassword { hash, iterations, salt, key: decode(key)? },
        _ => bail!(EXPECTED),
    };
    ensure!(fields.is_empty(), EXPECTED);
    Ok((name.to_owned(), hash, salted.credential()))
}
