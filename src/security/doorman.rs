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
pub struct Doorman {
    max_count: usize,
    /// What sets `max_count`.
    bound_by: &'static str,
    max_per_address: usize,
    max_for_address: BTreeMap<IpAddr, usize>,
    max_on_probation: usize,
    state: Mutex<State>,
}

/// One listener.
#[derive(Clone)]
pub struct Door {
    pub name: Arc<str>,
    pub max_count: usize,
    pub is_for_nodes: bool,
}

#[derive(Default)]
struct State {
    tickets_issued: u64,
    clients: BTreeMap<u64, Place>,
    per_address: BTreeMap<IpAddr, usize>,
    per_door: BTreeMap<Arc<str>, usize>,
    /// Oldest first. Dropping a sender evicts its connection.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    on_probation: BTreeMap<Arc<str>, BTreeMap<u64, oneshot::Sender<()>>>,
}

#[derive(Clone)]
struct Place {
    door: Door,
    address: IpAddr,
}

enum Room {
    Free,
    HeldByStranger(u64),
}

/// A connection's place, which is free again when this is dropped.
pub struct Ticket {
    doorman: Arc<Doorman>,
    number: u64,
    eviction: oneshot::Receiver<()>,
    place: Place,
    /// Why it cannot stay as a client, however much room there is.
    objection: Option<String>,
}

impl Doorman {
    /// Blocks, if an override names a host.
    pub fn new(limits: &ConnectionLimits, max_descriptors: usize) -> Result<Arc<Self>, String> {
        // The rest are for the files of logs, for the quorum's, and for other nodes.
        let for_clients = max_descriptors - (max_descriptors / 2).min(4096 + max_descriptors / 8);
        let mut max_for_address = BTreeMap::new();
        for (host, &count) in &limits.max_for_host {
            let found = (host.as_str(), 0).to_socket_addrs();
            let found = found.map_err(|error| format!("max.connections.per.ip.overrides: {host}: {error}"))?;
            max_for_address.extend(found.map(|address| (address.ip().to_canonical(), count)));
        }
        Ok(Arc::new(Self {
            max_count: limits.max_count.min(for_clients),
            bound_by: if limits.max_count <= for_clients { "max.connections" } else { "the limit on open files" },
            max_per_address: limits.max_per_address,
            max_for_address,
            max_on_probation: (max_descriptors / 32).clamp(4, 512),
            state: Mutex::default(),
        }))
    }

    /// `objection` is any reason of the caller's own for not taking a client.
    pub fn admit(self: &Arc<Self>, door: &Door, address: IpAddr, objection: Option<String>) -> Result<Ticket, String> {
        let (state, (keep, eviction)) = (&mut *self.state.lock(), oneshot::channel());
        let (number, place) = (state.tickets_issued, Place { door: door.clone(), address });
        state.tickets_issued += 1;
        match objection.clone().map_or_else(|| self.find_room(state, &place), Err) {
            Ok(Room::Free) => {
                state.seat(number, place.clone());
                state.strangers.insert(number, keep);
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
        Ok(Ticket { doorman: self.clone(), number, eviction, place, objection })
    }

    fn find_room(&self, state: &State, Place { door, address }: &Place) -> Result<Room, String> {
        let max_for_address = self.max_for_address.get(address).copied().unwrap_or(self.max_per_address);
        if state.per_address.get(address).copied().unwrap_or(0) >= max_for_address {
            return Err(format!("its address has {max_for_address} connections, which is max.connections.per.ip"));
        }
        let is_door_full = state.per_door.get(&door.name).copied().unwrap_or(0) >= door.max_count;
        if !is_door_full && state.clients.len() < self.max_count {
            return Ok(Room::Free);
        }
        let makes_way =
            |number: &u64| !is_door_full || state.clients.get(number).is_some_and(|place| place.door.name == door.name);
        match state.strangers.keys().copied().find(makes_way) {
            Some(oldest) => Ok(Room::HeldByStranger(oldest)),
            None if is_door_full => Err(format!("there are {} connections, which is max.connections", door.max_count)),
            None => Err(format!("there are {} connections, and {} allows no more", self.max_count, self.bound_by)),
        }
    }
}

impl State {
    fn seat(&mut self, number: u64, place: Place) {
        *self.per_address.entry(place.address).or_default() += 1;
        *self.per_door.entry(place.door.name.clone()).or_default() += 1;
        self.clients.insert(number, place);
    }

    fn vacate(&mut self, number: u64) {
        self.strangers.remove(&number);
        self.on_probation.values_mut().for_each(|waiting| drop(waiting.remove(&number)));
        if let Some(Place { door, address }) = self.clients.remove(&number) {
            self.per_door.entry(door.name).and_modify(|count| *count -= 1);
            self.per_address.entry(address).and_modify(|count| *count -= 1);
            self.per_address.extract_if(address..=address, |_, count| *count == 0).for_each(drop);
        }
    }
}

impl Ticket {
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
    pub fn settle(&mut self) -> Result<(), String> {
        self.objection.take().map_or(Ok(()), Err)?;
        let state = &mut *self.doorman.state.lock();
        if state.strangers.remove(&self.number).is_none() {
            let waiting = state.on_probation.get_mut(&self.place.door.name);
            waiting.and_then(|waiting| waiting.remove(&self.number)).ok_or(Self::EVICTED)?;
            if let Room::HeldByStranger(oldest) = self.doorman.find_room(state, &self.place)? {
                state.vacate(oldest);
            }
            state.seat(self.number, self.place.clone());
        }
        Ok(())
    }

    const EVICTED: &str = "it had not logged in or spoken, and a newer connection needed its place";
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.doorman.state.lock().vacate(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_newcomer_that_has_logged_in_takes_a_strangers_place() {
        let (max_for_address, state) = Default::default();
        let doorman =
            Doorman { max_count: 1, bound_by: "", max_per_address: 9, max_for_address, max_on_probation: 2, state };
        let (doorman, door) = (Arc::new(doorman), Door { name: "any".into(), max_count: 9, is_for_nodes: false });
        let admit = || doorman.admit(&door, [127, 0, 0, 1].into(), None);

        let [mut first, mut second, _third, mut fourth] = [(); 4].map(|()| admit().unwrap());
        assert_eq!([first.settle().is_ok(), second.settle().is_ok(), fourth.settle().is_ok()], [true, false, false]);
        assert!(admit().is_err());
        drop(first);
        let [mut silent, mut newcomer] = [(); 2].map(|()| admit().unwrap());
        assert_eq!([newcomer.settle().is_ok(), silent.settle().is_ok()], [true, false]);
    }
}
