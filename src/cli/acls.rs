//! `floodmark acls`: lists, adds and removes ACLs.

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Subcommand};
use floodmark_client::Client;
use floodmark_security::{Acl, AclFilter, Named, Operation, PatternType, ResourceKind};
use serde_json::{Value, json};

use super::connect::ConnectionArgs;
use super::output::{format_count, format_table};
use super::{Confirmation, print_stderr};

/// Show and change the ACLs that say which principal may do what.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark acls allow User:shop write --topic orders\n  floodmark acls list")]
pub struct AclsCommand {
    #[command(subcommand)]
    action: AclsAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum AclsAction {
    /// List ACLs. If a resource is given, lists all that apply to it, including prefixed and wildcard ones
    #[command(after_help = "Example:\n  floodmark acls list --topic orders")]
    List(AclFilterArgs),
    /// Allow operations
    #[command(after_help = "Example:\n  floodmark acls allow User:billing read --topic orders --group billing")]
    Allow(AclRuleArgs),
    /// Deny operations, even if another ACL allows them
    #[command(after_help = "Example:\n  floodmark acls deny User:guest all --topic payments- --prefixed")]
    Deny(AclRuleArgs),
    /// Remove ACLs. If a resource is given, removes only those with exactly that name
    #[command(after_help = "Example:\n  floodmark acls remove --principal User:billing --topic orders")]
    Remove {
        #[command(flatten)]
        filter: AclFilterArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

// The resources that ACLs are created for, or searched by.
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
    /// Treat the names as prefixes
    #[arg(long, requires = "named")]
    prefixed: bool,
}

// The ACLs to create: one for each combination of resource and operation.
#[derive(Args)]
struct AclRuleArgs {
    /// User:NAME, or User:* for everybody
    #[arg(value_parser = parse_principal)]
    principal: String,
    /// The operations, separated by commas
    #[arg(required = true, value_delimiter = ',', num_args = 1, value_parser = operations())]
    operations: Vec<Operation>,
    #[command(flatten)]
    resources: AclResourceArgs,
    /// Apply only to clients at this IP address, or in this CIDR range
    #[arg(long, default_value = "*")]
    host: String,
}

// Selects existing ACLs.
#[derive(Args)]
struct AclFilterArgs {
    #[command(flatten)]
    resources: AclResourceArgs,
    /// Only ACLs for this principal
    #[arg(long, value_name = "User:NAME")]
    principal: Option<String>,
    /// Only ACLs for this operation
    #[arg(long, value_parser = operations())]
    operation: Option<Operation>,
    /// Only ACLs with this host
    #[arg(long)]
    host: Option<String>,
    /// Only ACLs that allow
    #[arg(long, conflicts_with = "deny")]
    allow: bool,
    /// Only ACLs that deny
    #[arg(long)]
    deny: bool,
}

impl AclsCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        match &self.action {
            AclsAction::List(filter) => {
                let acls = filter.find_matching(&client, true).await?;
                self.connection.print_result(&acls_to_json(&acls), format_acls(&acls))
            }
            AclsAction::Allow(rule) | AclsAction::Deny(rule) => {
                let acls = rule.to_acls(matches!(self.action, AclsAction::Allow(_)))?;
                client.create_acls(&acls).await?;
                self.connection.print_result(&acls_to_json(&acls), format_acls(&acls))
            }
            AclsAction::Remove { filter, confirmation } => {
                let acls = filter.find_matching(&client, false).await?;
                ensure!(!acls.is_empty(), "no ACL matches");
                self.connection.print_preview(&format_acls(&acls))?;
                confirmation.require(&format!("Remove {}?", format_count(acls.len(), "ACL")))?;
                client.delete_acls(&acls).await?;
                self.connection
                    .print_result(&acls_to_json(&acls), format!("Removed {}.", format_count(acls.len(), "ACL")))
            }
        }
    }
}

impl AclResourceArgs {
    fn patterns(&self) -> Vec<(ResourceKind, &str, PatternType)> {
        let pattern_type = if self.prefixed { PatternType::Prefixed } else { PatternType::Literal };
        let named = [
            (ResourceKind::Topic, &self.topic),
            (ResourceKind::Group, &self.group),
            (ResourceKind::TransactionalId, &self.transactional_id),
        ];
        let named =
            named.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| (kind, &**name, pattern_type)));
        named.chain(self.cluster.then_some((ResourceKind::Cluster, Acl::CLUSTER_NAME, PatternType::Literal))).collect()
    }
}

impl AclRuleArgs {
    fn to_acls(&self, allows: bool) -> Result<Vec<Acl>> {
        let mut acls = Vec::new();
        for (kind, name, pattern_type) in self.resources.patterns() {
            if name.contains('*') && (name != "*" || pattern_type == PatternType::Prefixed) {
                print_stderr(format_args!(
                    "note: the * in {name:?} stands only for itself; for a prefix, use --prefixed"
                ));
            }
            for &operation in &self.operations {
                let acl = Acl {
                    kind,
                    name: name.to_owned(),
                    pattern_type,
                    principal: self.principal.clone(),
                    host: self.host.clone(),
                    operation,
                    allows,
                };
                ensure!(acl.can_match_a_host(), "--host {:?} is not an IP address or a CIDR range", self.host);
                ensure!(kind.supports(operation), "there is no operation {} on a {}", operation.name(), kind.name());
                acls.push(acl);
            }
        }
        ensure!(!acls.is_empty(), "give --topic, --group, --transactional-id or --cluster");
        Ok(acls)
    }
}

impl AclFilterArgs {
    /// Returns the ACLs that match the flags. With `finds_covering`, a resource name also matches the prefixed and
    /// wildcard ACLs that apply to it.
    async fn find_matching(&self, client: &Client, finds_covering: bool) -> Result<Vec<Acl>> {
        let filter = AclFilter {
            principal: self.principal.clone(),
            host: self.host.clone(),
            operation: self.operation,
            allows: (self.allow || self.deny).then_some(self.allow),
            ..AclFilter::default()
        };
        let finds_covering = finds_covering && !self.resources.prefixed;
        let filters =
            Vec::from_iter(self.resources.patterns().into_iter().map(|(kind, name, pattern_type)| AclFilter {
                kind: Some(kind),
                name: Some(name.to_owned()),
                pattern_type: (!finds_covering).then_some(pattern_type),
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
    names.try_map(|name| Operation::from_name(&name).ok_or("unknown operation"))
}

fn parse_principal(text: &str) -> Result<String, &'static str> {
    text.strip_prefix("User:").filter(|name| !name.is_empty()).map(|_| text.to_owned()).ok_or("expected User:NAME")
}

/// The table's headings. In lower case, they are also the JSON keys.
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
