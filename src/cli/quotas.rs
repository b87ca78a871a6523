//! `floodmark quotas`: lists, sets and deletes client quotas.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use floodmark_client::QuotaDescription;
use floodmark_security::{Named, QuotaEntity, QuotaEntityKind};
use serde_json::{Value, json};

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::settings::parse_key_value;

/// Show and change client quotas. Each broker enforces a quota separately.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark quotas set --user alice producer_byte_rate=1000000\n  floodmark quotas list"
)]
pub struct QuotasCommand {
    #[command(subcommand)]
    action: QuotasAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum QuotasAction {
    /// Show every quota
    #[command(after_help = "Example:\n  floodmark quotas list")]
    List,
    /// Set producer_byte_rate, consumer_byte_rate, request_percentage or controller_mutation_rate, or for an IP address
    /// connection_creation_rate
    #[command(after_help = "Example:\n  floodmark quotas set --default-user consumer_byte_rate=50000000")]
    Set {
        #[command(flatten)]
        entity_args: QuotaEntityArgs,
        /// The quotas, with their rates
        #[arg(required = true, value_name = "QUOTA=RATE", value_parser = parse_rate)]
        rates: Vec<(String, f64)>,
    },
    /// Delete quotas
    #[command(after_help = "Example:\n  floodmark quotas delete --user alice producer_byte_rate")]
    Delete {
        #[command(flatten)]
        entity_args: QuotaEntityArgs,
        /// The names of the quotas
        #[arg(required = true, value_name = "QUOTA")]
        names: Vec<String>,
    },
}

// The user, client id or IP address that a quota applies to.
#[derive(Args)]
#[group(required = true)]
struct QuotaEntityArgs {
    /// Apply to this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Apply to each user that has no quota of its own
    #[arg(long, conflicts_with = "user")]
    default_user: bool,
    /// Apply to this client id
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Apply to each client id that has no quota of its own
    #[arg(long, conflicts_with = "client_id")]
    default_client_id: bool,
    /// Apply to this IP address
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<String>,
    /// Apply to each IP address that has no quota of its own
    #[arg(long, conflicts_with = "ip")]
    default_ip: bool,
}

impl QuotasCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        match &self.action {
            QuotasAction::List => self.print_quotas(&client.describe_quotas().await?),
            QuotasAction::Set { entity_args, rates } => {
                let entity = entity_args.entity()?;
                let changes = rates.iter().map(|(name, rate)| (&**name, Some(*rate)));
                client.alter_quotas(&entity, &Vec::from_iter(changes)).await?;
                let quotas =
                    rates.iter().cloned().map(|(name, rate)| QuotaDescription { entity: entity.clone(), name, rate });
                self.print_quotas(&Vec::from_iter(quotas))
            }
            QuotasAction::Delete { entity_args, names } => {
                let entity = entity_args.entity()?;
                let existing = client.describe_quotas().await?;
                let is_set = |name: &String| existing.iter().any(|quota| quota.entity == entity && quota.name == *name);
                if let Some(name) = names.iter().find(|name| !is_set(name)) {
                    bail!("{name:?} is not set for the {entity}");
                }
                client.alter_quotas(&entity, &Vec::from_iter(names.iter().map(|name| (&**name, None)))).await?;
                self.connection
                    .print_result(&json!({ "deleted_quotas": names }), format!("Deleted {}.", names.join(", ")))
            }
        }
    }

    fn print_quotas(&self, quotas: &[QuotaDescription]) -> Result<()> {
        let object = |QuotaDescription { entity, name, rate }: &QuotaDescription| {
            let entity = Value::from_iter(entity.0.iter().map(|(kind, name)| (kind.name(), name.clone())));
            json!({ "entity": entity, "quota": name, "rate": rate })
        };
        let row = |quota: &QuotaDescription| {
            [quota.entity.to_string(), quota.name.escape_debug().to_string(), quota.rate.to_string()]
        };
        let text = format_table(["ENTITY", "QUOTA", "RATE"], quotas.iter().map(row));
        self.connection.print_result(&Vec::from_iter(quotas.iter().map(object)), text)
    }
}

impl QuotaEntityArgs {
    fn entity(&self) -> Result<QuotaEntity> {
        let parts = [
            (QuotaEntityKind::User, &self.user, self.default_user),
            (QuotaEntityKind::ClientId, &self.client_id, self.default_client_id),
            (QuotaEntityKind::Ip, &self.ip, self.default_ip),
        ];
        let given = parts.into_iter().filter(|(_, name, is_default)| name.is_some() || *is_default);
        Ok(QuotaEntity::from_wire(given.map(|(kind, name, _)| (kind.name(), name.as_deref())))?)
    }
}

fn parse_rate(text: &str) -> Result<(String, f64), String> {
    let (name, rate) = parse_key_value(text)?;
    Ok((name, rate.trim().parse().map_err(|_| format!("{rate:?} is not a number"))?))
}
