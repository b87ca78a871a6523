//! A node's listeners: where it binds, what it advertises, and how it connects to the same listeners on other nodes.

use floodmark_host::Address;

use crate::table::*;
use crate::{
    ClientSecurity, ConfigError, ConfigValues, Findings, SaslMechanism, SecurityProtocol, ServerSecurity, Setting,
};

/// One entry of `listeners`, with its advertised address and security settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub name: String,
    pub bind: Address,
    /// An empty host stands for the machine's name, and port 0 for the port that was bound.
    pub advertised: Address,
    pub security: ServerSecurity,
    pub max_connections: usize,
    /// The limit on new connections per second, if this listener has one of its own.
    pub max_per_second: Option<u32>,
}

/// All of a node's Kafka listeners, and the security settings for its own connections to other nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Listeners {
    /// The listeners for clients. The one named by `inter_broker` also serves other brokers.
    pub broker: Vec<Endpoint>,
    pub controller: Vec<Endpoint>,
    /// The name of the inter-broker listener.
    pub inter_broker: String,
    /// How this node secures its connections to the inter-broker listeners of other nodes.
    pub to_brokers: ClientSecurity,
    /// How this node secures its connections to controller listeners.
    pub to_controllers: ClientSecurity,
}

impl Listeners {
    pub(crate) fn read(values: &ConfigValues, has_peers: bool, findings: &mut Findings) -> Option<Self> {
        let mut controller_names: Vec<String> =
            values.list(&CONTROLLER_LISTENER_NAMES).map(str::to_uppercase).collect();
        if controller_names.is_empty() {
            controller_names.push("CONTROLLER".to_owned());
        }
        let bound = findings.keep_error(named_addresses(values, &LISTENERS));
        let advertised = findings.keep_error(named_addresses(values, &ADVERTISED_LISTENERS)).unwrap_or_default();
        let bound = bound?;
        if let Some((name, _)) = advertised.iter().find(|(name, _)| address_of(&bound, name).is_none()) {
            findings.errors.push(values.error(&ADVERTISED_LISTENERS, format!("listeners has none named {name}")));
        }
        let names = Vec::from_iter(bound.iter().map(|(name, _)| name).chain(&controller_names));
        let has_clients = bound.iter().any(|(name, _)| !controller_names.contains(name));
        check_prefixes(values, &names, has_clients, findings);

        let read_endpoint = |(name, bind): &(String, Address)| {
            let protocol = findings.keep_error(protocol_of(values, name))?;
            let own_values = values.for_scope(name);
            Some(Endpoint {
                name: name.clone(),
                bind: bind.clone(),
                advertised: address_of(&advertised, name).unwrap_or(bind).clone(),
                security: ServerSecurity::read(&own_values, name, protocol, findings)?,
                max_connections: own_values.get(&MAX_CONNECTIONS),
                max_per_second: own_values
                    .is_scoped(&MAX_CONNECTION_RATE)
                    .then(|| own_values.get(&MAX_CONNECTION_RATE)),
            })
        };
        let endpoints = Vec::from_iter(bound.iter().map(read_endpoint));
        let endpoints = endpoints.into_iter().collect::<Option<_>>()?;
        findings.keep_error(Self::from_endpoints(values, endpoints, &controller_names, has_peers))
    }

    fn from_endpoints(
        values: &ConfigValues,
        endpoints: Vec<Endpoint>,
        controller_names: &[String],
        has_peers: bool,
    ) -> Result<Self, ConfigError> {
        let (controller, broker): (Vec<_>, Vec<_>) =
            endpoints.into_iter().partition(|endpoint| controller_names.contains(&endpoint.name));
        if let Some(wildcard) =
            broker.iter().find(|endpoint| endpoint.advertised.is_wildcard() && !endpoint.advertised.host.is_empty())
        {
            let problem =
                format!("clients cannot connect to {}; advertise an address of this machine", wildcard.advertised);
            return Err(values.error(&ADVERTISED_LISTENERS, problem));
        }

        let inter_broker = inter_broker_name(values, &broker)?;
        // A node that will never connect to another needs no login of its own.
        let connect_security = |name: &str, mechanism_setting| {
            if !has_peers && controller.is_empty() {
                return Ok(ClientSecurity::default());
            }
            let security = ClientSecurity::for_node(values, name, protocol_of(values, name)?, mechanism_setting)?;
            let own_listener = broker.iter().chain(&controller).find(|endpoint| endpoint.name == name);
            match own_listener.and_then(|endpoint| endpoint.security.sasl.as_ref()).zip(security.login.as_ref()) {
                Some((sasl, login)) if sasl.mechanisms.iter().all(|enabled| enabled.mechanism != login.mechanism()) => {
                    Err(values.error(
                        mechanism_setting,
                        format!("that mechanism is not in sasl.enabled.mechanisms of listener {name}"),
                    ))
                }
                _ => Ok(security),
            }
        };
        // A dedicated controller connects to a broker only to see whether its port is closed, which needs no login.
        let to_brokers = if broker.is_empty() {
            ClientSecurity::default()
        } else {
            connect_security(&inter_broker, &INTER_BROKER_MECHANISM)?
        };
        let to_controllers = connect_security(&controller_names[0], &CONTROLLER_MECHANISM)?;
        Ok(Self { broker, controller, inter_broker, to_brokers, to_controllers })
    }

    /// Checks that a node that started with the listeners `initial` can change to these while it runs. It can add and
    /// remove listeners for clients, and change any listener's credentials and limits.
    pub(crate) fn check_can_replace(&self, initial: &Self) -> Result<(), ConfigError> {
        let for_nodes = |listeners: &Self| {
            let inter_broker = listeners.broker.iter().filter(|endpoint| endpoint.name == listeners.inter_broker);
            let endpoints = inter_broker.chain(&listeners.controller);
            Vec::from_iter(endpoints.map(|endpoint| (endpoint.name.clone(), endpoint.bind.clone())))
        };
        if for_nodes(self) != for_nodes(initial) {
            return Err(ConfigError(
                "the listeners that nodes use cannot be added, moved or removed at run time".to_owned(),
            ));
        }
        for old in initial.all() {
            if self.all().any(|new| new.name == old.name && new.security.protocol() != old.security.protocol()) {
                return Err(ConfigError(format!("the protocol of listener {} cannot change at run time", old.name)));
            }
        }
        Ok(())
    }

    pub fn all(&self) -> impl Iterator<Item = &Endpoint> {
        self.broker.iter().chain(&self.controller)
    }

    /// Returns the names of the listeners that anyone on the network can use without authenticating.
    pub fn unauthenticated_public_names(&self) -> impl Iterator<Item = &str> {
        self.all()
            .filter(move |endpoint| !endpoint.security.authenticates() && !endpoint.bind.is_loopback())
            .map(|endpoint| endpoint.name.as_str())
    }
}

/// Chooses the inter-broker listener among the broker's `listeners`.
fn inter_broker_name(values: &ConfigValues, listeners: &[Endpoint]) -> Result<String, ConfigError> {
    let exists = |name: &str| listeners.iter().any(|endpoint| endpoint.name == name);
    let setting =
        if values.is_set(&INTER_BROKER_LISTENER_NAME) { &INTER_BROKER_LISTENER_NAME } else { &INTER_BROKER_PROTOCOL };
    let name = values.get::<String>(setting).to_uppercase();
    let named_protocol = SecurityProtocol::from_name(&values.get::<String>(&INTER_BROKER_PROTOCOL));
    if listeners.is_empty() {
        Ok(name)
    } else if values.is_set(&INTER_BROKER_PROTOCOL)
        && exists(&name)
        && named_protocol != Some(protocol_of(values, &name)?)
    {
        Err(values
            .error(&INTER_BROKER_PROTOCOL, format!("brokers would use listener {name}, which has another protocol")))
    } else if exists(&name) {
        Ok(name)
    } else if values.is_set(setting) {
        Err(values.error(setting, "listeners has no such broker listener"))
    } else {
        Ok(listeners[0].name.clone())
    }
}

/// Checks the settings whose `listener.name.` prefix matches no listener. Such a setting is an error if ignoring it
/// could leave a listener unprotected. Otherwise it gets a warning.
fn check_prefixes(values: &ConfigValues, listeners: &[&String], has_clients: bool, findings: &mut Findings) {
    let names_listener = |scope: &str, listener: &str| match scope.strip_prefix(&listener.to_lowercase()) {
        Some("") => true,
        rest => rest.and_then(|rest| SaslMechanism::from_name(&rest.strip_prefix('.')?.to_uppercase())).is_some(),
    };
    for (scope, property) in values.scoped() {
        if listeners.iter().any(|listener| names_listener(scope, listener)) {
            continue;
        }
        let problem = "its prefix names no listener of this node, or no mechanism";
        // A dedicated controller may share its file with the brokers, and so have settings for their listeners.
        let mut mapped = values.list(&LISTENER_PROTOCOLS).filter_map(|item| item.split_once(':'));
        let is_for_brokers = !has_clients && mapped.any(|(listener, _)| names_listener(scope, listener.trim()));
        // A listener that lacked one of these would turn clients away, never let more in.
        let is_harmless =
            ["sasl.jaas.config", "sasl.kerberos.service.name", "ssl.keystore.", "ssl.key.password", "max.connection"]
                .iter()
                .any(|name| property.key.contains(name));
        if is_for_brokers || is_harmless {
            findings.warnings.push(property.error(format!("ignored, because {problem}")).0);
        } else {
            findings.errors.push(property.error(format!("{problem}, so it would protect nothing")));
        }
    }
}

fn address_of<'a>(addresses: &'a [(String, Address)], name: &str) -> Option<&'a Address> {
    addresses.iter().find(|(candidate, _)| candidate == name).map(|(_, address)| address)
}

/// Parses a list of `NAME://HOST:PORT`, converting the names to upper case.
fn named_addresses(values: &ConfigValues, setting: &Setting) -> Result<Vec<(String, Address)>, ConfigError> {
    let mut addresses = Vec::new();
    for item in values.list(setting) {
        let malformed = || values.error(setting, format!("{item:?} is not NAME://HOST:PORT"));
        let (name, address) = item.split_once("://").filter(|(name, _)| !name.is_empty()).ok_or_else(malformed)?;
        let name = name.to_uppercase();
        if address_of(&addresses, &name).is_some() {
            return Err(values.error(setting, format!("two listeners are named {name}")));
        }
        addresses.push((name, address.parse().map_err(|problem| values.error(setting, problem))?));
    }
    Ok(addresses)
}

/// Returns a listener's protocol: its entry in `listener.security.protocol.map`, or else the protocol that it is named
/// after.
fn protocol_of(values: &ConfigValues, name: &str) -> Result<SecurityProtocol, ConfigError> {
    let mut protocol = SecurityProtocol::from_name(name);
    for item in values.list(&LISTENER_PROTOCOLS) {
        let malformed = || {
            values.error(
                &LISTENER_PROTOCOLS,
                format!("{item:?} is not NAME:PROTOCOL, where PROTOCOL is {}", SecurityProtocol::NAMES),
            )
        };
        let (listener, mapped) = item.split_once(':').ok_or_else(malformed)?;
        let mapped = SecurityProtocol::from_name(mapped.trim()).ok_or_else(malformed)?;
        if listener.trim().eq_ignore_ascii_case(name) {
            protocol = Some(mapped);
        }
    }
    // If any listener is secured, one that was left out of the map must not silently default to PLAINTEXT.
    let is_secure = |text: &str| {
        SecurityProtocol::from_name(text.trim()).is_some_and(|protocol| protocol != SecurityProtocol::default())
    };
    let mapped = values.list(&LISTENER_PROTOCOLS).filter_map(|item| Some(item.split_once(':')?.1));
    let named = values.list(&LISTENERS).filter_map(|item| Some(item.split_once(':')?.0));
    match protocol {
        None if mapped.chain(named).any(is_secure) => {
            Err(values.error(&LISTENER_PROTOCOLS, format!("it must give the protocol of listener {name}")))
        }
        _ => Ok(protocol.unwrap_or_default()),
    }
}
