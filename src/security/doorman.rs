//! How many connections a node takes, and whose.
//!
//! A connection is a stranger until it has logged in and spoken. When there is no room, the oldest stranger makes way, so
//! that sockets which are opened and left cannot keep anybody out. Nodes never count, and can always get as far as saying
//! who they are: on their listeners a few more strangers are let in on probation.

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

struct Place {
    door: Arc<str>,
    address: IpAddr,
}

/// A connection's place, which is free again when this is dropped.
pub struct Ticket {
    doorman: Arc<Doorman>,
    number: u64,
    eviction: oneshot::Receiver<()>,
    /// If it is on probation, why it cannot stay as a client.
    objection: Option<String>,
}

impl Doorman {
    /// Blocks, if an override names a host.
    pub fn new(limits: &ConnectionLimits, max_descriptors: usize) -> Result<Arc<Self>, String> {
        // The rest are for the files of logs, for the quorum's, and for other nodes.
        let for_clients = max_descriptors - (max_descriptors / 2).min(4096);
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
        let (number, objection) =
            (state.tickets_issued, objection.or_else(|| self.make_room(state, door, address).err()));
        state.tickets_issued += 1;
        match objection {
            None => {
                *state.per_address.entry(address).or_default() += 1;
                *state.per_door.entry(door.name.clone()).or_default() += 1;
                state.clients.insert(number, Place { door: door.name.clone(), address });
                state.strangers.insert(number, keep);
            }
            Some(objection) if !door.is_for_nodes => return Err(objection),
            Some(_) => {
                let waiting = state.on_probation.entry(door.name.clone()).or_default();
                if waiting.len() >= self.max_on_probation {
                    waiting.pop_first();
                }
                waiting.insert(number, keep);
            }
        }
        Ok(Ticket { doorman: self.clone(), number, eviction, objection })
    }

    fn make_room(&self, state: &mut State, door: &Door, address: IpAddr) -> Result<(), String> {
        let max_for_address = self.max_for_address.get(&address).copied().unwrap_or(self.max_per_address);
        if state.per_address.get(&address).copied().unwrap_or(0) >= max_for_address {
            return Err(format!("its address has {max_for_address} connections, which is max.connections.per.ip"));
        }
        let is_door_full = state.per_door.get(&door.name).copied().unwrap_or(0) >= door.max_count;
        if !is_door_full && state.clients.len() < self.max_count {
            return Ok(());
        }
        let makes_way =
            |number: &u64| !is_door_full || state.clients.get(number).is_some_and(|place| place.door == door.name);
        match state.strangers.keys().copied().find(makes_way) {
            Some(oldest) => state.vacate(oldest),
            None if is_door_full => {
                return Err(format!("there are {} connections, which is max.connections", door.max_count));
            }
            None => {
                return Err(format!("there are {} connections, and {} allows no more", self.max_count, self.bound_by));
            }
        }
        Ok(())
    }
}

impl State {
    fn vacate(&mut self, number: u64) {
        self.strangers.remove(&number);
        self.on_probation.values_mut().for_each(|waiting| drop(waiting.remove(&number)));
        if let Some(Place { door, address }) = self.clients.remove(&number) {
            self.per_door.entry(door).and_modify(|count| *count -= 1);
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
        self.doorman.state.lock().strangers.remove(&self.number).map(drop).ok_or_else(|| Self::EVICTED.to_owned())
    }

    const EVICTED: &str = "it had not logged in or spoken, and a newer connection needed its place";
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.doorman.state.lock().vacate(self.number);
    }
}
