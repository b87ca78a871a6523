//! Quotas: who has which rate (KIP-546), and the meters that hold clients to them.

mod meter;

use std::collections::BTreeMap;
use std::net::IpAddr;

use floodmark_wire::{ApiError, ErrorCode};
pub use meter::{QuotaMeter, QuotaMeters};
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Serialize};

use crate::Named;

const MAX_NAME_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaKind {
    ProducedBytes,
    FetchedBytes,
    /// In percent of one thread.
    RequestTime,
    /// Partitions created or deleted.
    Mutations,
    Connections,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaEntityKind {
    User,
    ClientId,
    Ip,
}

impl Named for QuotaKind {
    const ALL: &[(Self, i8, &str)] = &[
        (Self::ProducedBytes, 0, "producer_byte_rate"),
        (Self::FetchedBytes, 1, "consumer_byte_rate"),
        (Self::RequestTime, 2, "request_percentage"),
        (Self::Mutations, 3, "controller_mutation_rate"),
        (Self::Connections, 4, "connection_creation_rate"),
    ];
}

impl Named for QuotaEntityKind {
    const ALL: &[(Self, i8, &str)] = &[(Self::User, 0, "user"), (Self::ClientId, 1, "client-id"), (Self::Ip, 2, "ip")];
}

/// A user, a client id, the two together, or an address. A part with no name stands for each that has no quota of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity(pub BTreeMap<QuotaEntityKind, Option<String>>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quotas(Map<(QuotaEntity, QuotaKind), f64>);

impl QuotaEntity {
    pub fn from_wire<'a>(parts: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Result<Self, ApiError> {
        let mut entity = BTreeMap::new();
        for (kind, name) in parts {
            let kind = QuotaEntityKind::from_name(kind)
                .ok_or_else(|| invalid(format!("There is no entity type {kind:?}.")))?;
            let name = match name {
                Some(name) if name.is_empty() || name.len() > MAX_NAME_BYTES => {
                    return Err(invalid(format!(
                        "The name of a {} has from 1 to {MAX_NAME_BYTES} bytes.",
                        kind.name()
                    )));
                }
                Some(name) if kind == QuotaEntityKind::Ip => {
                    let address = name.parse::<IpAddr>().map_err(|_| invalid(format!("{name:?} is no IP address.")))?;
                    Some(address.to_canonical().to_string())
                }
                name => name.map(str::to_owned),
            };
            if entity.insert(kind, name).is_some() {
                return Err(invalid(format!("The entity has the type {} twice.", kind.name())));
            }
        }
        match entity.len() {
            0 => Err(invalid("The entity is empty.".to_owned())),
            2.. if entity.contains_key(&QuotaEntityKind::Ip) => {
                Err(invalid("An ip is an entity by itself.".to_owned()))
            }
            _ => Ok(Self(entity)),
        }
    }

    /// The kind of quota that `key` names, if this entity can have it at this rate.
    pub fn check(&self, key: &str, rate: Option<f64>) -> Result<QuotaKind, ApiError> {
        let suits = |kind: &QuotaKind| (*kind == QuotaKind::Connections) == self.0.contains_key(&QuotaEntityKind::Ip);
        let kind = QuotaKind::from_name(key).filter(suits).ok_or_else(|| {
            let known = Vec::from_iter(QuotaKind::ALL.iter().filter(|(kind, ..)| suits(kind)).map(|(.., name)| *name));
            invalid(format!("This entity cannot have the quota {key:?}; it can have {}.", known.join(", ")))
        })?;
        let may_have_fraction = matches!(kind, QuotaKind::RequestTime | QuotaKind::Mutations);
        match rate {
            Some(rate) if !(rate > 0.0 && rate.is_finite()) => {
                Err(invalid(format!("{key} is {rate}, and must be above 0.")))
            }
            Some(rate) if !may_have_fraction && rate.fract() != 0.0 => {
                Err(invalid(format!("{key} is {rate}, and must be whole.")))
            }
            _ => Ok(kind),
        }
    }
}

impl std::fmt::Display for QuotaEntity {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let part = |(kind, name): (&QuotaEntityKind, &Option<String>)| match name {
            Some(name) => format!("{} {name:?}", kind.name()),
            None => format!("default {}", kind.name()),
        };
        formatter.write_str(&Vec::from_iter(self.0.iter().map(part)).join(" with "))
    }
}

impl Quotas {
    pub fn count(&self) -> usize {
        self.0.size()
    }

    /// Those of one entity come together.
    pub fn iter(&self) -> impl Iterator<Item = (&QuotaEntity, QuotaKind, f64)> {
        self.0.iter().map(|((entity, kind), &rate)| (entity, *kind, rate))
    }

    /// Cheap, and false after any change.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }

    pub(crate) fn get(&self, entity: &QuotaEntity, kind: QuotaKind) -> Option<f64> {
        self.0.get(&(entity.clone(), kind)).copied()
    }

    pub(crate) fn set(&mut self, entity: QuotaEntity, kind: QuotaKind, rate: Option<f64>) {
        match rate {
            Some(rate) => self.0.insert_mut((entity, kind), rate),
            None => drop(self.0.remove_mut(&(entity, kind))),
        }
    }

    /// The rate for a client, and the entity whose clients all share it. The more specific quota wins, the user's first.
    pub fn for_client(&self, kind: QuotaKind, user: &str, client_id: &str) -> Option<(QuotaEntity, f64)> {
        let (user, client) = ((QuotaEntityKind::User, user), (QuotaEntityKind::ClientId, client_id));
        let mut ways = entity_candidates(user)
            .into_iter()
            .flat_map(|user| entity_candidates(client).map(|client| [user.clone(), client]));
        ways.find_map(|parts| self.resolve(kind, QuotaEntity(parts.into_iter().flatten().collect()), &[user, client]))
    }

    pub fn for_address(&self, address: IpAddr) -> Option<(QuotaEntity, f64)> {
        let ip = (QuotaEntityKind::Ip, &*address.to_string());
        entity_candidates(ip)
            .into_iter()
            .find_map(|part| self.resolve(QuotaKind::Connections, QuotaEntity(part.into_iter().collect()), &[ip]))
    }

    fn resolve(
        &self,
        kind: QuotaKind,
        entity: QuotaEntity,
        names: &[(QuotaEntityKind, &str)],
    ) -> Option<(QuotaEntity, f64)> {
        let key = (entity, kind);
        let rate = *self.0.get(&key)?;
        let named = names.iter().filter(|(part, _)| key.0.0.contains_key(part));
        Some((QuotaEntity(named.map(|&(part, name)| (part, Some(name.to_owned()))).collect()), rate))
    }
}

/// By its name, by default, or not at all.
fn entity_candidates((kind, name): (QuotaEntityKind, &str)) -> [Option<(QuotaEntityKind, Option<String>)>; 3] {
    [Some((kind, Some(name.to_owned()))), Some((kind, None)), None]
}

fn invalid(problem: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}
