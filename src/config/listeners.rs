//! Where a node listens, and the addresses that it gives out.

use floodmark_host::Address;

use crate::table::*;
use crate::{ConfigError, Setting, Values};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub name: String,
    pub bind: Address,
    /// An empty host stands for the machine's name, and port 0 for the port that was bound.
    pub advertised: Address,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listeners {
    /// For clients, and for followers on the one named `inter_broker`.
    pub broker: Vec<Endpoint>,
    pub controller: Vec<Endpoint>,
    pub inter_broker: String,
}

impl Listeners {
    pub(crate) fn read(values: &Values) -> Result<Self, ConfigError> {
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
        for name in bound.iter().map(|(name, _)| name).chain(&controller_names) {
            check_plaintext(values, name)?;
        }

        let endpoints = bound.iter().map(|(name, bind)| {
            let advertised = address_of(&advertised, name).unwrap_or(bind).clone();
            Endpoint { name: name.clone(), bind: bind.clone(), advertised }
        });
        let (controller, broker): (Vec<_>, Vec<_>) = endpoints.partition(|each| controller_names.contains(&each.name));
        if let Some(wildcard) = broker.iter().find(|each| ["0.0.0.0", "::"].contains(&each.advertised.host.as_str())) {
            let problem =
                format!("clients cannot connect to {}; advertise an address of this machine", wildcard.advertised);
            return Err(values.error(&ADVERTISED_LISTENERS, problem));
        }

        let is_broker_listener = |name: &str| broker.iter().any(|endpoint| endpoint.name == name);
        let inter_broker = match values.text(&INTER_BROKER_LISTENER_NAME).map(str::to_uppercase) {
            Some(name) if broker.is_empty() || is_broker_listener(&name) => name,
            Some(_) => return Err(values.error(&INTER_BROKER_LISTENER_NAME, "listeners has no such broker listener")),
            None if is_broker_listener("PLAINTEXT") => "PLAINTEXT".to_owned(),
            None => broker.first().map(|first| first.name.clone()).unwrap_or_default(),
        };
        Ok(Self { broker, controller, inter_broker })
    }
}

fn address_of<'a>(addresses: &'a [(String, Address)], name: &str) -> Option<&'a Address> {
    addresses.iter().find(|(candidate, _)| candidate == name).map(|(_, address)| address)
}

fn named_addresses(values: &Values, setting: &Setting) -> Result<Vec<(String, Address)>, ConfigError> {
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

fn check_plaintext(values: &Values, name: &str) -> Result<(), ConfigError> {
    let mut protocol = ["SSL", "SASL_PLAINTEXT", "SASL_SSL"].contains(&name).then_some((name, &LISTENERS));
    for item in values.list(&LISTENER_PROTOCOLS) {
        let malformed = || values.error(&LISTENER_PROTOCOLS, format!("{item:?} is not NAME:PROTOCOL"));
        let (listener, mapped) = item.split_once(':').ok_or_else(malformed)?;
        if listener.trim().eq_ignore_ascii_case(name) {
            protocol = Some((mapped.trim(), &LISTENER_PROTOCOLS));
        }
    }
    match protocol {
        Some((protocol, setting)) if !protocol.eq_ignore_ascii_case("PLAINTEXT") => {
            Err(values
                .error(setting, format!("listener {name} would use {protocol}, and Floodmark has only PLAINTEXT")))
        }
        _ => Ok(()),
    }
}
