//! Who a node is, and where it finds the quorum.

use floodmark_host::Address;
use floodmark_wire::NodeId;

use crate::table::*;
use crate::{ConfigError, ConfigValues, Listeners};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessRoles {
    pub broker: bool,
    pub controller: bool,
}

/// A founder of the quorum. `controller.quorum.bootstrap.servers` gives no ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InitialVoter {
    pub id: Option<NodeId>,
    pub address: Address,
}

pub(crate) fn read_node_id(values: &ConfigValues) -> Result<Option<NodeId>, ConfigError> {
    match (NodeId::from_wire(values.get(&NODE_ID)), NodeId::from_wire(values.get(&BROKER_ID))) {
        (Some(node), Some(broker)) if node != broker => Err(values.error(&BROKER_ID, format!("node.id is {node}"))),
        (None, None) if !values.get::<bool>(&BROKER_ID_GENERATION_ENABLE) => {
            Err(values.error(&BROKER_ID_GENERATION_ENABLE, "node.id must then be set"))
        }
        (node, broker) => Ok(node.or(broker)),
    }
}

pub(crate) fn read_initial_voters(values: &ConfigValues) -> Result<Vec<InitialVoter>, ConfigError> {
    let with_ids = values.is_set(&QUORUM_VOTERS);
    let setting = if with_ids { &QUORUM_VOTERS } else { &QUORUM_BOOTSTRAP_SERVERS };
    let mut seeds: Vec<InitialVoter> = Vec::new();
    for item in values.list(setting) {
        let (id, address) =
            match item.split_once('@').map(|(id, rest)| (id.parse().ok().and_then(NodeId::from_wire), rest)) {
                Some((Some(id), address)) if with_ids => (Some(id), address),
                _ if with_ids => return Err(values.error(setting, format!("{item:?} is not ID@HOST:PORT"))),
                _ => (None, item),
            };
        let address: Address = address.parse().map_err(|problem| values.error(setting, problem))?;
        if seeds.iter().any(|seed| seed.address == address || with_ids && seed.id == id) {
            return Err(values.error(setting, format!("{item:?} repeats an id or an address")));
        }
        seeds.push(InitialVoter { id, address });
    }
    Ok(seeds)
}

pub(crate) fn read_roles(
    values: &ConfigValues,
    id: Option<NodeId>,
    seeds: &[InitialVoter],
    listeners: &Listeners,
) -> Result<ProcessRoles, ConfigError> {
    let is_listed = id.is_some() && seeds.iter().any(|seed| seed.id == id);
    let has_role = |role: &str| values.list(&PROCESS_ROLES).any(|listed| listed == role);
    let roles = match values.is_set(&PROCESS_ROLES) {
        true => ProcessRoles { broker: has_role("broker"), controller: has_role("controller") },
        false => {
            ProcessRoles { broker: true, controller: seeds.is_empty() || is_listed || !listeners.controller.is_empty() }
        }
    };
    let (setting, problem) = match roles {
        ProcessRoles { broker: false, controller: false } => (&PROCESS_ROLES, "expected broker, controller or both"),
        ProcessRoles { controller: false, .. } if seeds.is_empty() => {
            (&QUORUM_VOTERS, "a broker must be told where its controllers are")
        }
        ProcessRoles { controller: false, .. } if is_listed => {
            (&QUORUM_VOTERS, "it lists this node, whose process.roles lacks controller")
        }
        ProcessRoles { controller: false, .. } if !listeners.controller.is_empty() => {
            (&LISTENERS, "a node without the controller role cannot have a controller listener")
        }
        ProcessRoles { controller: true, .. } if id.is_none() && seeds.len() > 1 => {
            (&NODE_ID, "a controller needs an id")
        }
        ProcessRoles { controller: true, .. } if values.is_set(&QUORUM_VOTERS) && !is_listed => (
            &QUORUM_VOTERS,
            "this node is a controller, and its node.id is not among them; one that joins later uses controller.quorum.bootstrap.servers",
        ),
        ProcessRoles { controller: true, broker }
            if listeners.controller.is_empty() && !(broker && seeds.is_empty()) =>
        {
            (&LISTENERS, "a controller needs a listener that controller.listener.names names")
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
