//! `floodmark acls`.

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Subcommand};
use floodmark_client::Client;
use floodmark_security::{Acl, AclFilter, Named, Operation, PatternType, ResourceKind};
use serde_json::{Value, json};

use super::connect::ConnectionArgs;
use super::output::{format_count, format_table};
use super::{Confirmation, print_stderr};

/// Show and change who may do what.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark acls allow User:shop write --topic orders\n  floodmark acls list")]
pub struct AclsCommand {
    #[command(subcommand)]
    action: AclsAction,
    #[command(flatten)]
    connect: ConnectionArgs,
}

#[derive(Subcommand)]
enum AclsAction {
    /// Show ACLs. For a resource, that is all that bear on it, with prefixes and wildcards
    #[command(after_help = "Example:\n  floodmark acls list --topic orders")]
    List(AclFilterArgs),
    /// Allow operations
    #[command(after_help = "Example:\n  floodmark acls allow User:billing read --topic orders --group billing")]
    Allow(AclRuleArgs),
    /// Deny operations, whatever is allowed
    #[command(after_help = "Example:\n  floodmark acls deny User:guest all --topic payments- --prefixed")]
    Deny(AclRuleArgs),
    /// Remove ACLs. For a resource, that is only those with this very name
    #[command(after_help = "Example:\n  floodmark acls remove --principal User:billing --topic orders")]
    Remove {
        #[command(flatten)]
        choice: AclFilterArgs,
        #[command(flatten)]
        consent: Confirmation,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("named").args(["topic", "group", "transactional_id"]).multiple(true))]
struct AclResourceArgs {
    /// A topic, or * for all. May be repeated
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// A group, or * for all. May be repeated
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// A transactional id, or * for all. May be repeated
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// The names are prefixes
    #[arg(long, requires = "named")]
    prefixed: bool,
}

#[derive(Args)]
struct AclRuleArgs {
    /// User:NAME, or User:* for everybody
    #[arg(value_parser = parse_principal)]
    principal: String,
    /// Separated by commas
    #[arg(required = true, value_delimiter = ',', num_args = 1, value_parser = operations())]
    operations: Vec<Operation>,
    #[command(flatten)]
    resources: AclResourceArgs,
    /// Only from this IP address, or this range in CIDR notation
    #[arg(long, default_value = "*")]
    host: String,
}

#[derive(Args)]
struct AclFilterArgs {
    #[command(flatten)]
    resources: AclResourceArgs,
    /// Only those of this principal
    #[arg(long, value_name = "User:NAME")]
    principal: Option<String>,
    /// Only those for this operation
    #[arg(long, value_parser = operations())]
    operation: Option<Operation>,
    /// Only those with this host
    #[arg(long)]
    host: Option<String>,
    /// Only those that allow
    #[arg(long, conflicts_with = "deny")]
    allow: bool,
    /// Only those that deny
    #[arg(long)]
    deny: bool,
}

impl AclsCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.connect().await?;
        match &self.action {
            AclsAction::List(choice) => {
                let acls = choice.find_matching(&client, true).await?;
                self.connect.print_result(&acls_to_json(&acls), format_acls(&acls))
            }
            AclsAction::Allow(rule) | AclsAction::Deny(rule) => {
                let acls = rule.to_acls(matches!(self.action, AclsAction::Allow(_)))?;
                client.create_acls(&acls).await?;
                self.connect.print_result(&acls_to_json(&acls), format_acls(&acls))
            }
            AclsAction::Remove { choice, consent } => {
                let acls = choice.find_matching(&client, false).await?;
                ensure!(!acls.is_empty(), "no ACL is like that");
                self.connect.print_preview(&format_acls(&acls))?;
                consent.require(&format!("Remove {}?", format_count(acls.len(), "ACL")))?;
                client.delete_acls(&acls).await?;
                self.connect.print_result(&acls_to_json(&acls), format!("Removed {}.", format_count(acls.len(), "ACL")))
            }
        }
    }
}

impl AclResourceArgs {
    fn patterns(&self) -> Vec<(ResourceKind, &str, PatternType)> {
        let matching = if self.prefixed { PatternType::Prefixed } else { PatternType::Literal };
        let named = [
            (ResourceKind::Topic, &self.topic),
            (ResourceKind::Group, &self.group),
            (ResourceKind::TransactionalId, &self.transactional_id),
        ];
        let named = named.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| (kind, &**name, matching)));
        named.chain(self.cluster.then_some((ResourceKind::Cluster, Acl::CLUSTER_NAME, PatternType::Literal))).collect()
    }
}

impl AclRuleArgs {
    fn to_acls(&self, allows: bool) -> Result<Vec<Acl>> {
        let mut acls = Vec::new();
        for (kind, name, matching) in self.resources.patterns() {
            if name.contains('*') && (name != "*" || matching == PatternType::Prefixed) {
                print_stderr(format_args!(
                    "note: the * in {name:?} stands only for itself; for a prefix, use --prefixed"
                ));
            }
            for &operation in &self.operations {
                let (name, principal, host) = (name.to_owned(), self.principal.clone(), self.host.clone());
                let acl = Acl { kind, name, pattern_type: matching, principal, host, operation, allows };
                ensure!(acl.can_match_a_host(), "--host {:?} is no IP address, and no range of them", self.host);
                ensure!(kind.supports(operation), "there is no operation {} on a {}", operation.name(), kind.name());
                acls.push(acl);
            }
        }
        ensure!(!acls.is_empty(), "give --topic, --group, --transactional-id or --cluster");
        Ok(acls)
    }
}

impl AclFilterArgs {
    async fn find_matching(&self, client: &Client, finds_covering: bool) -> Result<Vec<Acl>> {
        let filter = AclFilter {
            principal: self.principal.clone(),
            host: self.host.clone(),
            operation: self.operation,
            allows: (self.allow || self.deny).then_some(self.allow),
            ..AclFilter::default()
        };
        let finds_covering = finds_covering && !self.resources.prefixed;
        let filters = Vec::from_iter(self.resources.patterns().into_iter().map(|(kind, name, matching)| AclFilter {
            kind: Some(kind),
            name: Some(name.to_owned()),
            pattern_type: (!finds_covering).then_some(matching),
            finds_covering,
            ..AclFilter::default()
        }));
        let mut acls = client.describe_acls(&filter).await?;
        acls.retain(|acl| filters.is_empty() || filters.iter().any(|filter| filter.matches(acl)));
        Ok(acls)
    }
}

fn operations() -> impl TypedValueParser<Value = Operation> {
    let names = PossibleValuesParser::new(Operation::ALL.iter().map(|(.., name)| name));
    names.try_map(|name| Operation::from_name(&name).ok_or("it is no operation"))
}

fn parse_principal(text: &str) -> Result<String, &'static str> {
    text.strip_prefix("User:").filter(|name| !name.is_empty()).map(|_| text.to_owned()).ok_or("expected User:NAME")
}

const COLUMNS: [&str; 7] = ["RESOURCE", "NAME", "PATTERN", "PRINCIPAL", "HOST", "PERMISSION", "OPERATION"];

fn column_values(acl: &Acl) -> [&str; 7] {
    let permission = if acl.allows { "allow" } else { "deny" };
    [acl.kind.name(), &acl.name, acl.pattern_type.name(), &acl.principal, &acl.host, permission, acl.operation.name()]
}

fn format_acls(acls: &[Acl]) -> String {
    format_table(COLUMNS, acls.iter().map(|acl| column_values(acl).map(|text| text.escape_debug().to_string())))
}

fn acls_to_json(acls: &[Acl]) -> Value {
    let object = |acl| Value::from_iter(COLUMNS.map(str::to_lowercase).into_iter().zip(column_values(acl)));
    json!(Vec::from_iter(acls.iter().map(object)))
}
