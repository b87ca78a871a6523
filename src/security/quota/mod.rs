//! Client quotas (KIP-546): which rate applies to which user, client id or address. [`meter`] enforces them.

mod meter;

use std::collections::BTreeMap;
use std::net::IpAddr;

use floodmark_wire::{ApiError, ErrorCode};
pub use meter::{QuotaMeter, QuotaMeters};
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Serialize};

use crate::Named;

const MAX_NAME_BYTES: usize = 4096;

/// What a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaKind {
    ProducedBytes,
    FetchedBytes,
    /// Time spent on requests, as a percentage of one thread.
    RequestTime,
    /// Partitions created or deleted.
    Mutations,
    /// New connections from one IP address.
    Connections,
}

/// The type of one part of a [`QuotaEntity`].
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

/// What a quota is set on: a user, a client id, both together, or an IP address. A part whose name is `None` is the
/// default, which applies to each user, client id or address that has no quota of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity(pub BTreeMap<QuotaEntityKind, Option<String>>);

/// The rates of all of a cluster's quotas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quotas(Map<(QuotaEntity, QuotaKind), f64>);

impl QuotaEntity {
    /// Parses and validates an entity from pairs of entity type and name.
    pub fn from_wire<'a>(parts: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Result<Self, ApiError> {
        let mut entity = BTreeMap::new();
        for (kind, name) in parts {
            let kind = QuotaEntityKind::from_name(kind)
                .ok_or_else(|| invalid(format!("There is no entity type {kind:?}.")))?;
            let name = match name {
                Some(name) if name.is_empty() || name.len() > MAX_NAME_BYTES => {
                    return Err(invalid(format!(
                        "The name of a {} must have from 1 to {MAX_NAME_BYTES} bytes.",
                        kind.name()
                    )));
                }
                Some(name) if kind == QuotaEntityKind::Ip => {
                    let address =
                        name.parse::<IpAddr>().map_err(|_| invalid(format!("{name:?} is not an IP address.")))?;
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
                Err(invalid("An ip cannot be combined with another entity type.".to_owned()))
            }
            _ => Ok(Self(entity)),
        }
    }

    /// Checks that this entity can have the quota named `key` at this rate, and returns the quota's kind.
    pub fn check(&self, key: &str, rate: Option<f64>) -> Result<QuotaKind, ApiError> {
        let applies = |kind: &QuotaKind| (*kind == QuotaKind::Connections) == self.0.contains_key(&QuotaEntityKind::Ip);
        let kind = QuotaKind::from_name(key).filter(applies).ok_or_else(|| {
            let known =
                Vec::from_iter(QuotaKind::ALL.iter().filter(|(kind, ..)| applies(kind)).map(|(.., name)| *name));
            invalid(format!("This entity cannot have the quota {key:?}; it can have {}.", known.join(", ")))
        })?;
        let may_have_fraction = matches!(kind, QuotaKind::RequestTime | QuotaKind::Mutations);
        match rate {
            Some(rate) if !(rate > 0.0 && rate.is_finite()) => {
                Err(invalid(format!("{key} is {rate}, and must be above 0.")))
            }
            Some(rate) if !may_have_fraction && rate.fract() != 0.0 => {
                Err(invalid(format!("{key} is {rate}, and must be a whole number.")))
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

    /// Iterates over all quotas, grouped by entity.
    pub fn iter(&self) -> impl Iterator<Item = (&QuotaEntity, QuotaKind, f64)> {
        self.0.iter().map(|((entity, kind), &rate)| (entity, *kind, rate))
    }

    /// Cheaply checks, by comparing pointers, that no quota has changed between `other` and this.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }

    pub(crate) fn get(&self, entity: &QuotaEntity, kind: QuotaKind) -> Option<f64> {
        self.0.get(&(entity.clone(), kind)).copied()
    }

    pub(crate) fn set(&mut self, entity: QuotaEntity, kind: QuotaKind, rate: Option<f64>) {
        match rate {
            Some(rate) => self.0.insert_mut((entity, kind), rate),
            None => {
                self.0.remove_mut(&(entity, kind));
            }
        }
    }

    /// Finds the quota for a client. Returns the entity whose connections share the quota, and its rate. The most
    /// specific quota wins, with the user taking precedence over the client id.
    pub fn for_client(&self, kind: QuotaKind, user: &str, client_id: &str) -> Option<(QuotaEntity, f64)> {
        let user = (QuotaEntityKind::User, user);
        let client = (QuotaEntityKind::ClientId, client_id);
        let mut candidates = entity_candidates(user)
            .into_iter()
            .flat_map(|user| entity_candidates(client).map(|client| [user.clone(), client]));
        candidates
            .find_map(|parts| self.resolve(kind, QuotaEntity(parts.into_iter().flatten().collect()), &[user, client]))
    }

    /// Like [`Self::for_client`], for the connection rate of an IP address.
    pub fn for_address(&self, address: IpAddr) -> Option<(QuotaEntity, f64)> {
        let ip = (QuotaEntityKind::Ip, &*address.to_string());
        entity_candidates(ip)
            .into_iter()
            .find_map(|part| self.resolve(QuotaKind::Connections, QuotaEntity(part.into_iter().collect()), &[ip]))
    }

    /// Looks up the quota of `entity`, and replaces its default parts with the actual `names`. So each user or client
    /// id that falls under a default quota gets a meter of its own.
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

/// Returns the ways in which an entity can mention one part, most specific first: by name, as the default, or not at
/// all.
fn entity_candidates((kind, name): (QuotaEntityKind, &str)) -> [Option<(QuotaEntityKind, Option<String>)>; 3] {
    [Some((kind, Some(name.to_owned()))), Some((kind, None)), None]
}

fn invalid(problem: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}
