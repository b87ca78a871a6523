//! `floodmark quotas`.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use floodmark_client::Quota;
use floodmark_security::{Entity, EntityKind, Named};
use serde_json::{Value, json};

use super::connect::Connect;
use super::output::table;
use super::settings::parse_key_value;

/// Show and change the rates that clients are held to, on each broker.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark quotas set --user alice producer_byte_rate=1000000\n  floodmark quotas list"
)]
pub struct Quotas {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// Show every quota
    #[command(after_help = "Example:\n  floodmark quotas list")]
    List,
    /// Set producer_byte_rate, consumer_byte_rate, request_percentage or controller_mutation_rate; or for an address
    /// connection_creation_rate
    #[command(after_help = "Example:\n  floodmark quotas set --default-user consumer_byte_rate=50000000")]
    Set {
        #[command(flatten)]
        whose: Whose,
        /// The quotas, with their rates
        #[arg(required = true, value_name = "QUOTA=RATE", value_parser = parse_rate)]
        rates: Vec<(String, f64)>,
    },
    /// Take quotas away
    #[command(after_help = "Example:\n  floodmark quotas delete --user alice producer_byte_rate")]
    Delete {
        #[command(flatten)]
        whose: Whose,
        /// The names of the quotas
        #[arg(required = true, value_name = "QUOTA")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[group(required = true)]
struct Whose {
    /// This user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Each user who has no quota of their own
    #[arg(long, conflicts_with = "user")]
    default_user: bool,
    /// This client id
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Each client id that has no quota of its own
    #[arg(long, conflicts_with = "client_id")]
    default_client_id: bool,
    /// This IP address
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<String>,
    /// Each address that has no quota of its own
    #[arg(long, conflicts_with = "ip")]
    default_ip: bool,
}

impl Quotas {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        match &self.action {
            Action::List => self.show(&client.quotas().await?),
            Action::Set { whose, rates } => {
                let (entity, changes) = (whose.entity()?, rates.iter().map(|(name, rate)| (&**name, Some(*rate))));
                client.alter_quotas(&entity, &Vec::from_iter(changes)).await?;
                let set = rates.iter().cloned().map(|(name, rate)| Quota { entity: entity.clone(), name, rate });
                self.show(&Vec::from_iter(set))
            }
            Action::Delete { whose, names } => {
                let (entity, known) = (whose.entity()?, client.quotas().await?);
                let is_set = |name: &String| known.iter().any(|quota| quota.entity == entity && quota.name == *name);
                if let Some(name) = names.iter().find(|name| !is_set(name)) {
                    bail!("{name:?} is not set for the {entity}");
                }
                client.alter_quotas(&entity, &Vec::from_iter(names.iter().map(|name| (&**name, None)))).await?;
                self.connect.show(&json!({ "deleted_quotas": names }), format!("Deleted {}.", names.join(", ")))
            }
        }
    }

    fn show(&self, quotas: &[Quota]) -> Result<()> {
        let object = |Quota { entity, name, rate }: &Quota| {
            let entity = Value::from_iter(entity.0.iter().map(|(kind, name)| (kind.name(), name.clone())));
            json!({ "entity": entity, "quota": name, "rate": rate })
        };
        let row =
            |quota: &Quota| [quota.entity.to_string(), quota.name.escape_debug().to_string(), quota.rate.to_string()];
        let text = table(["ENTITY", "QUOTA", "RATE"], quotas.iter().map(row));
        self.connect.show(&Vec::from_iter(quotas.iter().map(object)), text)
    }
}

impl Whose {
    fn entity(&self) -> Result<Entity> {
        let parts = [
            (EntityKind::User, &self.user, self.default_user),
            (EntityKind::ClientId, &self.client_id, self.default_client_id),
            (EntityKind::Ip, &self.ip, self.default_ip),
        ];
        let given = parts.into_iter().filter(|(_, name, is_default)| name.is_some() || *is_default);
        Ok(Entity::from_wire(given.map(|(kind, name, _)| (kind.name(), name.as_deref())))?)
    }
}

fn parse_rate(text: &str) -> Result<(String, f64), String> {
    let (name, rate) = parse_key_value(text)?;
    Ok((name, rate.trim().parse().map_err(|_| format!("{rate:?} is not a number"))?))
}
