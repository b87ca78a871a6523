//! A node's id and roles, and the initial voters of its quorum.

use floodmark_host::Address;
use floodmark_wire::NodeId;

use crate::table::*;
use crate::{ConfigError, ConfigValues, Listeners, Properties};

/// The value of `process.roles`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessRoles {
    pub broker: bool,
    pub controller: bool,
}

/// One of the voters that form the quorum when the cluster first starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InitialVoter {
    /// `None` if the voter comes from `controller.quorum.bootstrap.servers`, which gives no ids.
    pub id: Option<NodeId>,
    pub address: Address,
}

/// Reads `node.id` or its synonym `broker.id`. Returns `None` if an id is to be generated.
pub(crate) fn read_node_id(values: &ConfigValues) -> Result<Option<NodeId>, ConfigError> {
    match (NodeId::from_wire(values.get(&NODE_ID)), NodeId::from_wire(values.get(&BROKER_ID))) {
        (Some(node), Some(broker)) if node != broker => Err(values.error(&BROKER_ID, format!("node.id is {node}"))),
        (None, None) if !values.get::<bool>(&BROKER_ID_GENERATION_ENABLE) => {
            Err(values.error(&BROKER_ID_GENERATION_ENABLE, "node.id must then be set"))
        }
        (node, broker) => Ok(node.or(broker)),
    }
}

/// Fails for a file that was written for a cluster with ZooKeeper. Its brokers would each form a cluster of their own.
/// With `process.roles`, Kafka does not use ZooKeeper either, and the key is only a leftover.
pub(crate) fn refuse_zookeeper(properties: &Properties, values: &ConfigValues) -> Result<(), ConfigError> {
    match properties.iter().find(|property| property.key == "zookeeper.connect" && !property.value.is_empty()) {
        Some(property) if !values.is_set(&PROCESS_ROLES) => Err(property.error(
            "Floodmark has a metadata quorum of its own and does not use ZooKeeper; \
             remove this line, and list the nodes in controller.quorum.voters if there is more than one",
        )),
        _ => Ok(()),
    }
}

pub(crate) fn read_initial_voters(values: &ConfigValues) -> Result<Vec<InitialVoter>, ConfigError> {
    let with_ids = values.is_set(&QUORUM_VOTERS);
    let setting = if with_ids { &QUORUM_VOTERS } else { &QUORUM_BOOTSTRAP_SERVERS };
    let mut voters: Vec<InitialVoter> = Vec::new();
    for item in values.list(setting) {
        let (id, address) =
            match item.split_once('@').map(|(id, rest)| (id.parse().ok().and_then(NodeId::from_wire), rest)) {
                Some((Some(id), address)) if with_ids => (Some(id), address),
                _ if with_ids => return Err(values.error(setting, format!("{item:?} is not ID@HOST:PORT"))),
                _ => (None, item),
            };
        let address: Address = address.parse().map_err(|problem| values.error(setting, problem))?;
        if voters.iter().any(|voter| voter.address == address || with_ids && voter.id == id) {
            return Err(values.error(setting, format!("{item:?} repeats an id or an address")));
        }
        voters.push(InitialVoter { id, address });
    }
    Ok(voters)
}

/// Reads or infers the node's roles, and checks that they agree with its id, voters and listeners.
pub(crate) fn read_roles(
    values: &ConfigValues,
    id: Option<NodeId>,
    voters: &[InitialVoter],
    listeners: &Listeners,
) -> Result<ProcessRoles, ConfigError> {
    let is_listed = id.is_some() && voters.iter().any(|voter| voter.id == id);
    let has_role = |role: &str| values.list(&PROCESS_ROLES).any(|listed| listed == role);
    let roles = if values.is_set(&PROCESS_ROLES) {
        ProcessRoles { broker: has_role("broker"), controller: has_role("controller") }
    } else {
        ProcessRoles { broker: true, controller: voters.is_empty() || is_listed || !listeners.controller.is_empty() }
    };
    let (setting, problem) = match roles {
        ProcessRoles { broker: false, controller: false } => (&PROCESS_ROLES, "expected broker, controller or both"),
        ProcessRoles { controller: false, .. } if voters.is_empty() => {
            (&QUORUM_VOTERS, "a broker must be told where its controllers are")
        }
        ProcessRoles { controller: false, .. } if is_listed => {
            (&QUORUM_VOTERS, "it lists this node, but this node's process.roles does not include controller")
        }
        ProcessRoles { controller: false, .. } if !listeners.controller.is_empty() => {
            (&LISTENERS, "a node without the controller role cannot have a controller listener")
        }
        ProcessRoles { controller: true, .. } if id.is_none() && voters.len() > 1 => {
            (&NODE_ID, "a controller needs an id")
        }
        ProcessRoles { controller: true, .. } if values.is_set(&QUORUM_VOTERS) && !is_listed => (
            &QUORUM_VOTERS,
            "this node is a controller, and its node.id is not among them; a controller that joins an existing \
             quorum uses controller.quorum.bootstrap.servers instead",
        ),
        ProcessRoles { controller: true, broker }
            if listeners.controller.is_empty() && !(broker && voters.is_empty()) =>
        {
            (&LISTENERS, "a controller needs a listener that is named in controller.listener.names")
        }
        ProcessRoles { broker: true, .. } if listeners.broker.is_empty() => {
            (&LISTENERS, "a broker needs a listener for clients")
        }
        ProcessRoles { broker: false, .. } if !listeners.broker.is_empty() => {
            (&LISTENERS, "a node without the broker role can have only controller listeners")
        }
        _ => return Ok(roles),
    };
    Err(values.error(setting, problem))
}
