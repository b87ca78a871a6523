//! How many connections a node takes, and whose.
//!
//! A connection is a stranger until it has logged in and spoken. When strangers hold the last places, a newcomer is let
//! in on probation, and takes the place of the oldest once it has done both. So sockets that are opened and left keep
//! nobody out, and push nobody out. Nodes never count, and on their listeners there is always probation.

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;

use floodmark_config::ConnectionLimits;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// One for each node.
pub struct ConnectionQuotas {
    max_connections: usize,
    /// What sets `max_count`.
    limit_name: &'static str,
    max_per_address: usize,
    address_overrides: BTreeMap<IpAddr, usize>,
    max_on_probation: usize,
    state: Mutex<ConnectionTable>,
}

/// One listener.
#[derive(Clone)]
pub struct ListenerQuota {
    pub name: Arc<str>,
    pub max_connections: usize,
    pub is_for_nodes: bool,
}

#[derive(Default)]
struct ConnectionTable {
    permits_issued: u64,
    counted: BTreeMap<u64, ConnectionOrigin>,
    per_address: BTreeMap<IpAddr, usize>,
    per_listener: BTreeMap<Arc<str>, usize>,
    /// Oldest first. Dropping a sender evicts its connection.
    unconfirmed: BTreeMap<u64, oneshot::Sender<()>>,
    on_probation: BTreeMap<Arc<str>, BTreeMap<u64, oneshot::Sender<()>>>,
}

#[derive(Clone)]
struct ConnectionOrigin {
    listener: ListenerQuota,
    address: IpAddr,
}

enum SlotAvailability {
    Free,
    HeldByUnconfirmed(u64),
}

/// A connection's place, which is free again when this is dropped.
pub struct ConnectionPermit {
    quotas: Arc<ConnectionQuotas>,
    number: u64,
    eviction: oneshot::Receiver<()>,
    origin: ConnectionOrigin,
    /// Why it cannot stay as a client, however much room there is.
    client_refusal: Option<String>,
}

impl ConnectionQuotas {
    /// Blocks, if an override names a host.
    pub fn new(limits: &ConnectionLimits, max_descriptors: usize) -> Result<Arc<Self>, String> {
        // The rest are for the files of logs, for the quorum's, and for other nodes.
        let for_clients = max_descriptors - (max_descriptors / 2).min(4096 + max_descriptors / 8);
        let mut max_for_address = BTreeMap::new();
        for (host, &count) in &limits.host_overrides {
            let found = (host.as_str(), 0).to_socket_addrs();
            let found = found.map_err(|error| format!("max.connections.per.ip.overrides: {host}: {error}"))?;
            max_for_address.extend(found.map(|address| (address.ip().to_canonical(), count)));
        }
        Ok(Arc::new(Self {
            max_connections: limits.max_connections.min(for_clients),
            limit_name: if limits.max_connections <= for_clients {
                "max.connections"
            } else {
                "the limit on open files"
            },
            max_per_address: limits.max_per_address,
            address_overrides: max_for_address,
            max_on_probation: (max_descriptors / 32).clamp(4, 512),
            state: Mutex::default(),
        }))
    }

    /// `objection` is any reason of the caller's own for not taking a client.
    pub fn admit(
        self: &Arc<Self>,
        door: &ListenerQuota,
        address: IpAddr,
        objection: Option<String>,
    ) -> Result<ConnectionPermit, String> {
        let (state, (keep, eviction)) = (&mut *self.state.lock(), oneshot::channel());
        let (number, place) = (state.permits_issued, ConnectionOrigin { listener: door.clone(), address });
        state.permits_issued += 1;
        match objection.clone().map_or_else(|| self.find_slot(state, &place), Err) {
            Ok(SlotAvailability::Free) => {
                state.add(number, place.clone());
                state.unconfirmed.insert(number, keep);
            }
            Err(reason) if !door.is_for_nodes => return Err(reason),
            _ => {
                let waiting = state.on_probation.entry(door.name.clone()).or_default();
                if waiting.len() >= self.max_on_probation {
                    waiting.pop_first();
                }
                waiting.insert(number, keep);
            }
        }
        Ok(ConnectionPermit { quotas: self.clone(), number, eviction, origin: place, client_refusal: objection })
    }

    fn find_slot(
        &self,
        state: &ConnectionTable,
        ConnectionOrigin { listener: door, address }: &ConnectionOrigin,
    ) -> Result<SlotAvailability, String> {
        let max_for_address = self.address_overrides.get(address).copied().unwrap_or(self.max_per_address);
        if state.per_address.get(address).copied().unwrap_or(0) >= max_for_address {
            return Err(format!("its address has {max_for_address} connections, which is max.connections.per.ip"));
        }
        let is_door_full = state.per_listener.get(&door.name).copied().unwrap_or(0) >= door.max_connections;
        if !is_door_full && state.counted.len() < self.max_connections {
            return Ok(SlotAvailability::Free);
        }
        let makes_way = |number: &u64| {
            !is_door_full || state.counted.get(number).is_some_and(|place| place.listener.name == door.name)
        };
        match state.unconfirmed.keys().copied().find(makes_way) {
            Some(oldest) => Ok(SlotAvailability::HeldByUnconfirmed(oldest)),
            None if is_door_full => {
                Err(format!("there are {} connections, which is max.connections", door.max_connections))
            }
            None => {
                Err(format!("there are {} connections, and {} allows no more", self.max_connections, self.limit_name))
            }
        }
    }
}

impl ConnectionTable {
    fn add(&mut self, number: u64, place: ConnectionOrigin) {
        *self.per_address.entry(place.address).or_default() += 1;
        *self.per_listener.entry(place.listener.name.clone()).or_default() += 1;
        self.counted.insert(number, place);
    }

    fn remove(&mut self, number: u64) {
        self.unconfirmed.remove(&number);
        self.on_probation.values_mut().for_each(|waiting| drop(waiting.remove(&number)));
        if let Some(ConnectionOrigin { listener: door, address }) = self.counted.remove(&number) {
            self.per_listener.entry(door.name).and_modify(|count| *count -= 1);
            self.per_address.entry(address).and_modify(|count| *count -= 1);
            self.per_address.extract_if(address..=address, |_, count| *count == 0).for_each(drop);
        }
    }
}

impl ConnectionPermit {
    /// Connections are numbered as they are opened.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Runs `work`, unless this stranger has to make way first.
    pub async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> Result<T, String> {
        tokio::select! {
            biased;
            _ = &mut self.eviction => Err(Self::EVICTED.to_owned()),
            done = work => Ok(done),
        }
    }

    /// Makes it a client, which is never evicted.
    pub fn confirm_as_client(&mut self) -> Result<(), String> {
        self.client_refusal.take().map_or(Ok(()), Err)?;
        let state = &mut *self.quotas.state.lock();
        if state.unconfirmed.remove(&self.number).is_none() {
            let waiting = state.on_probation.get_mut(&self.origin.listener.name);
            waiting.and_then(|waiting| waiting.remove(&self.number)).ok_or(Self::EVICTED)?;
            if let SlotAvailability::HeldByUnconfirmed(oldest) = self.quotas.find_slot(state, &self.origin)? {
                state.remove(oldest);
            }
            state.add(self.number, self.origin.clone());
        }
        Ok(())
    }

    const EVICTED: &str = "it had not logged in or spoken, and a newer connection needed its place";
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.quotas.state.lock().remove(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_on_probation_evicts_an_unconfirmed_one_only_once_it_is_confirmed() {
        let (max_for_address, state) = Default::default();
        let doorman = ConnectionQuotas {
            max_connections: 1,
            limit_name: "",
            max_per_address: 9,
            address_overrides: max_for_address,
            max_on_probation: 2,
            state,
        };
        let (doorman, door) =
            (Arc::new(doorman), ListenerQuota { name: "any".into(), max_connections: 9, is_for_nodes: false });
        let admit = || doorman.admit(&door, [127, 0, 0, 1].into(), None);

        let [mut first, mut second, _third, mut fourth] = [(); 4].map(|()| admit().unwrap());
        assert_eq!(
            [first.confirm_as_client().is_ok(), second.confirm_as_client().is_ok(), fourth.confirm_as_client().is_ok()],
            [true, false, false]
        );
        assert!(admit().is_err());
        drop(first);
        let [mut silent, mut newcomer] = [(); 2].map(|()| admit().unwrap());
        assert_eq!([newcomer.confirm_as_client().is_ok(), silent.confirm_as_client().is_ok()], [true, false]);
    }
}
