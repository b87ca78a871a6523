//! `floodmark dump`: prints the contents of a log segment or of the metadata, straight from the files.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::ConsumerRecord;
use floodmark_config::{OverrideScope, Overrides};
use floodmark_controller::MetadataBackup;
use floodmark_host::os::OsDisk;
use floodmark_metadata::{MetadataImage, OverridesOwner, Partition, Topic};
use floodmark_wire::records::{Batch, BatchHeader, HEADER_BYTES};
use serde_json::{Value, json};

use super::output::{format_json, print_or_fail_if_closed};
use super::records::json::record_to_json;

/// Print a segment or the metadata straight from the disk. This needs no running node, and changes nothing.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark dump metadata floodmark-data/node-1")]
pub struct DumpCommand {
    #[command(subcommand)]
    action: DumpAction,
    /// Print a JSON object on each line, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum DumpAction {
    /// Print the batches of a .log file, and check their checksums
    #[command(after_help = "Example:\n  \
            floodmark dump segment floodmark-data/node-1/orders-0/00000000000000000000.log --records")]
    Segment {
        /// The segment's .log file
        file: PathBuf,
        /// Print each batch's records too
        #[arg(long)]
        records: bool,
    },
    /// Print the brokers, topics, partitions and settings
    #[command(after_help = "Example:\n  floodmark dump metadata metadata.backup --json")]
    Metadata {
        /// A backup file, or a controller's metadata.log.dir (by default, the first of its log.dirs)
        path: PathBuf,
    },
}

impl DumpCommand {
    pub fn run(self) -> Result<()> {
        match &self.action {
            DumpAction::Segment { file, records } => self.print_segment(file, *records),
            DumpAction::Metadata { path } => self.print_metadata(&MetadataBackup::read(&OsDisk, path)?.image),
        }
    }

    fn print_segment(&self, path: &Path, with_records: bool) -> Result<()> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut file = BufReader::new(file);
        let mut position = 0;
        let location = |position| format!("{}, at byte {position}", path.display());
        while let Some(batch) = read_next_batch(&mut file).with_context(|| location(position))? {
            let header = batch.header();
            let marker = batch.marker().map(|marker| format!("{:?}", marker.result).to_lowercase());
            self.print_line(
                "batch",
                &[
                    ("position", json!(position)),
                    ("bytes", json!(header.size)),
                    ("base_offset", json!(header.base_offset)),
                    ("last_offset", json!(header.last_offset())),
                    ("records", json!(header.record_count)),
                    ("leader_epoch", json!(header.leader_epoch)),
                    ("max_timestamp", json!(header.max_timestamp)),
                    (
                        "codec",
                        json!(format!("{:?}", header.codec().with_context(|| location(position))?).to_lowercase()),
                    ),
                    ("producer_id", json!(header.producer.map(|producer| producer.id))),
                    ("producer_epoch", json!(header.producer.map(|producer| producer.epoch))),
                    ("base_sequence", json!(header.producer.map(|producer| producer.base_sequence))),
                    ("transactional", json!(header.is_transactional())),
                    ("marker", json!(marker)),
                ],
            )?;
            if with_records && !header.is_control() {
                // The partition number is not printed, so any will do.
                let records = ConsumerRecord::decode_batch(&batch, 0).with_context(|| location(position))?;
                for record in records.iter().map(record_to_json) {
                    self.print_line(
                        "record",
                        &["offset", "timestamp", "key", "value", "headers"].map(|name| (name, record[name].clone())),
                    )?;
                }
            }
            position += header.size;
        }
        Ok(())
    }

    fn print_metadata(&self, image: &MetadataImage) -> Result<()> {
        self.print_line(
            "cluster",
            &[
                ("id", json!(image.cluster_name())),
                ("version", json!(image.version)),
                ("format_level", json!(image.format_level)),
                ("configs", without_secrets(OverrideScope::Cluster, &image.settings.overrides)),
            ],
        )?;
        for broker in image.brokers() {
            let endpoints = broker.endpoints.iter().map(|(name, address)| format!("{name}://{address}"));
            self.print_line(
                "broker",
                &[
                    ("id", json!(broker.id)),
                    ("state", json!(broker.state)),
                    ("epoch", json!(broker.epoch)),
                    ("rack", json!(broker.rack)),
                    ("endpoints", endpoints.collect()),
                    ("directories", broker.directories.iter().map(ToString::to_string).collect()),
                ],
            )?;
        }
        for owner in image.owners_of_overrides() {
            let owner_field = match owner {
                OverridesOwner::Broker(id) => ("broker", json!(id)),
                OverridesOwner::Group(id) => ("group", json!(id)),
                OverridesOwner::Subscription(name) => ("subscription", json!(name)),
            };
            self.print_line(
                "configs",
                &[owner_field, ("configs", without_secrets(owner.scope(), image.overrides(owner)))],
            )?;
        }
        for Topic { id, name, overrides, .. } in image.topics().map(|topic| &**topic) {
            self.print_line(
                "topic",
                &[("name", json!(name)), ("id", json!(id.to_string())), ("configs", json!(overrides))],
            )?;
            for (index, partition) in image.partitions_of(*id, 0) {
                self.print_partition(name, index, partition)?;
            }
        }
        Ok(())
    }

    fn print_partition(&self, topic: &str, index: i32, partition: &Partition) -> Result<()> {
        self.print_line(
            "partition",
            &[
                ("topic", json!(topic)),
                ("partition", json!(index)),
                ("leader", json!(partition.leader)),
                ("leader_epoch", json!(partition.leader_epoch)),
                ("replicas", json!(partition.replicas)),
                ("isr", json!(partition.in_sync_replicas)),
                ("min_isr", json!(partition.min_isr)),
                ("eligible", json!(partition.eligible_replicas)),
                ("last_known", json!(partition.last_known_replicas)),
                ("offline", partition.offline_replicas.iter().map(|broker| broker.id.0).collect()),
                ("adding", json!(partition.adding_replicas())),
                ("removing", json!(partition.removing_replicas())),
            ],
        )
    }

    /// Prints one item, as a JSON object or as `kind name=value …`. The text form leaves out fields that are null,
    /// false or empty.
    fn print_line(&self, kind: &str, fields: &[(&str, Value)]) -> Result<()> {
        if self.json {
            let object = Value::from_iter(fields.iter().cloned().chain([("kind", json!(kind))]));
            return print_or_fail_if_closed(format_json(&object)?);
        }
        let shown =
            fields.iter().filter(|(_, value)| ![json!(null), json!(false), json!([]), json!({})].contains(value));
        let mut line = kind.to_owned();
        for (name, value) in shown {
            line += &format!(" {name}={}", format_json(value)?);
        }
        print_or_fail_if_closed(line)
    }
}

/// Reads and verifies the next batch, or returns `None` at the end of the file. The buffer grows only as bytes are
/// read, so a damaged length cannot cause a huge allocation.
fn read_next_batch(file: &mut impl Read) -> Result<Option<Batch>> {
    let mut bytes = Vec::new();
    if file.take(HEADER_BYTES as u64).read_to_end(&mut bytes)? == 0 {
        return Ok(None);
    }
    ensure!(bytes.len() == HEADER_BYTES, "the file ends within a batch's header");
    let rest = BatchHeader::parse(&bytes)?.size - HEADER_BYTES;
    file.take(rest as u64).read_to_end(&mut bytes)?;
    Ok(Some(Batch::take(&mut bytes.into())?))
}

fn without_secrets(scope: OverrideScope, overrides: &Overrides) -> serde_json::Value {
    overrides.iter().map(|(name, value)| (name.as_str(), scope.shown_value(name, value))).collect()
}
