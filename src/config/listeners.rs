//! Where a node listens, the addresses that it gives out, and how it dials the same listeners on other nodes.

use floodmark_host::Address;

use crate::table::*;
use crate::{ClientSecurity, ConfigError, ConfigValues, SaslMechanism, SecurityProtocol, ServerSecurity, Setting};

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub name: String,
    pub bind: Address,
    /// An empty host stands for the machine's name, and port 0 for the port that was bound.
    pub advertised: Address,
    pub security: ServerSecurity,
    pub max_connections: usize,
}

#[derive(Clone, Debug)]
pub struct Listeners {
    /// For clients, and for followers on the one named `inter_broker`.
    pub broker: Vec<Endpoint>,
    pub controller: Vec<Endpoint>,
    pub inter_broker: String,
    pub to_brokers: ClientSecurity,
    pub to_controllers: ClientSecurity,
}

impl Listeners {
    pub(crate) fn read(
        values: &ConfigValues,
        has_peers: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let mut controller_names: Vec<String> =
            values.list(&CONTROLLER_LISTENER_NAMES).map(str::to_uppercase).collect();
        if controller_names.is_empty() {
            controller_names.push("CONTROLLER".to_owned());
        }
        let bound = named_addresses(values, &LISTENERS)?;
        let advertised = named_addresses(values, &ADVERTISED_LISTENERS)?;
        if let Some((name, _)) = advertised.iter().find(|(name, _)| address_of(&bound, name).is_none()) {
            return Err(values.error(&ADVERTISED_LISTENERS, format!("listeners has none named {name}")));
        }
        let names = Vec::from_iter(bound.iter().map(|(name, _)| name).chain(&controller_names));
        let has_clients = bound.iter().any(|(name, _)| !controller_names.contains(name));
        warnings.extend(check_prefixes(values, &names, has_clients)?);

        let endpoint = |(name, bind): &(String, Address)| {
            Ok(Endpoint {
                name: name.clone(),
                bind: bind.clone(),
                advertised: address_of(&advertised, name).unwrap_or(bind).clone(),
                security: ServerSecurity::read(values, name, protocol_of(values, name)?)?,
                max_connections: values.for_scope(name).get(&MAX_CONNECTIONS),
            })
        };
        let endpoints = bound.iter().map(endpoint).collect::<Result<Vec<_>, ConfigError>>()?.into_iter();
        let (controller, broker): (Vec<_>, Vec<_>) = endpoints.partition(|each| controller_names.contains(&each.name));
        if let Some(wildcard) =
            broker.iter().find(|each| each.advertised.is_wildcard() && !each.advertised.host.is_empty())
        {
            let problem =
                format!("clients cannot connect to {}; advertise an address of this machine", wildcard.advertised);
            return Err(values.error(&ADVERTISED_LISTENERS, problem));
        }

        let inter_broker = inter_broker_name(values, &broker)?;
        // A node that will never meet another needs no login of its own.
        let dial = |name: &str, choice| {
            if !has_peers && controller.is_empty() {
                return Ok(ClientSecurity::default());
            }
            let dialling = ClientSecurity::for_node(values, name, protocol_of(values, name)?, choice)?;
            let own = broker.iter().chain(&controller).find(|each| each.name == name);
            match own.and_then(|own| own.security.sasl.as_ref()).zip(dialling.login.as_ref()) {
                Some((sasl, login)) if sasl.mechanisms.iter().all(|each| each.mechanism != login.mechanism()) => {
                    Err(values.error(choice, format!("sasl.enabled.mechanisms of listener {name} lacks it")))
                }
                _ => Ok(dialling),
            }
        };
        // A controller dials a broker only to see whether its port is closed.
        let to_brokers =
            if broker.is_empty() { ClientSecurity::default() } else { dial(&inter_broker, &INTER_BROKER_MECHANISM)? };
        let to_controllers = dial(&controller_names[0], &CONTROLLER_MECHANISM)?;
        Ok(Self { broker, controller, inter_broker, to_brokers, to_controllers })
    }

    /// The names of those that anybody on the network can use.
    pub fn unauthenticated_public_names(&self) -> impl Iterator<Item = &str> {
        let all = self.broker.iter().chain(&self.controller);
        all.filter(move |each| !each.security.authenticates() && !each.bind.is_loopback())
            .map(|each| each.name.as_str())
    }
}

fn inter_broker_name(values: &ConfigValues, listeners: &[Endpoint]) -> Result<String, ConfigError> {
    let exists = |name: &str| listeners.iter().any(|endpoint| endpoint.name == name);
    let setting =
        if values.is_set(&INTER_BROKER_LISTENER_NAME) { &INTER_BROKER_LISTENER_NAME } else { &INTER_BROKER_PROTOCOL };
    let name = values.get::<String>(setting).to_uppercase();
    let promised = SecurityProtocol::from_name(&values.get::<String>(&INTER_BROKER_PROTOCOL));
    if listeners.is_empty() {
        Ok(name)
    } else if values.is_set(&INTER_BROKER_PROTOCOL) && exists(&name) && promised != Some(protocol_of(values, &name)?) {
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

/// Returns a warning for each setting whose prefix fits no listener, or fails if a listener may be left open by that.
fn check_prefixes(values: &ConfigValues, listeners: &[&String], has_clients: bool) -> Result<Vec<String>, ConfigError> {
    let fits = |scope: &str, listener: &str| match scope.strip_prefix(&listener.to_lowercase()) {
        Some("") => true,
        rest => rest.and_then(|rest| SaslMechanism::from_name(&rest.strip_prefix('.')?.to_uppercase())).is_some(),
    };
    let mut warnings = Vec::new();
    for (scope, property) in values.scoped() {
        if listeners.iter().any(|listener| fits(scope, listener)) {
            continue;
        }
        let problem = "its prefix names no listener of this node, or no mechanism";
        // A dedicated controller may share its file with the brokers, and nobody can log in by GSSAPI.
        let mut mapped = values.list(&LISTENER_PROTOCOLS).filter_map(|item| item.split_once(':'));
        let is_for_brokers = !has_clients && mapped.any(|(listener, _)| fits(scope, listener.trim()));
        // Without these a listener would refuse people, and not let them in.
        let is_harmless = ["sasl.jaas.config", "ssl.keystore.", "ssl.key.password", "max.connections"]
            .iter()
            .any(|name| property.key.contains(name));
        if !is_for_brokers && !is_harmless && !scope.ends_with(".gssapi") {
            return Err(property.error(format!("{problem}, so it would protect nothing")));
        }
        warnings.push(property.error(format!("ignored, because {problem}")).0);
    }
    Ok(warnings)
}

fn address_of<'a>(addresses: &'a [(String, Address)], name: &str) -> Option<&'a Address> {
    addresses.iter().find(|(candidate, _)| candidate == name).map(|(_, address)| address)
}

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

fn protocol_of(values: &ConfigValues, name: &str) -> Result<SecurityProtocol, ConfigError> {
    let mut protocol = SecurityProtocol::from_name(name);
    for item in values.list(&LISTENER_PROTOCOLS) {
        let malformed =
            || values.error(&LISTENER_PROTOCOLS, format!("{item:?} is not NAME: and then {}", SecurityProtocol::NAMES));
        let (listener, mapped) = item.split_once(':').ok_or_else(malformed)?;
        let mapped = SecurityProtocol::from_name(mapped.trim()).ok_or_else(malformed)?;
        if listener.trim().eq_ignore_ascii_case(name) {
            protocol = Some(mapped);
        }
    }
    // Where anything is secured, a listener that was forgotten must not quietly be open.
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
