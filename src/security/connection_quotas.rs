//! Limits on the number of connections, in total, per listener and per address.
//!
//! A connection is *unconfirmed* until it has logged in and sent its first request. If unconfirmed connections hold the
//! last free slots, a new connection is admitted *on probation*, without a slot. Once it is confirmed, it evicts the
//! oldest unconfirmed connection and takes that slot. So sockets that are opened and left idle neither keep a real
//! client out nor push one out.
//!
//! Connections from other nodes never count against the limits. On a listener that nodes use, a connection that exceeds
//! a limit is therefore always put on probation, since it may turn out to be a node.

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;

use floodmark_config::ConnectionLimits;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::QuotaMeter;

/// Counts one node's connections, and decides which new ones to admit.
pub struct ConnectionQuotas {
    max_descriptors: usize,
    limits: Mutex<Arc<Limits>>,
    state: Mutex<ConnectionTable>,
}

/// The limits that apply to all of the listeners together.
struct Limits {
    max_connections: usize,
    /// Which limit determined `max_connections`, for error messages.
    limit_name: &'static str,
    max_per_address: usize,
    address_overrides: BTreeMap<IpAddr, usize>,
    /// Enforces `max.connection.creation.rate`, if it is set.
    creation_rate: Option<QuotaMeter>,
}

/// The connection limit of one listener.
#[derive(Clone)]
pub struct ListenerQuota {
    pub name: Arc<str>,
    pub max_connections: usize,
    /// Whether other nodes connect to this listener.
    pub is_for_nodes: bool,
}

/// The open connections, each identified by its permit's number.
#[derive(Default)]
struct ConnectionTable {
    permits_issued: u64,
    /// The connections that hold a slot, whether confirmed or not.
    counted: BTreeMap<u64, ConnectionOrigin>,
    per_address: BTreeMap<IpAddr, usize>,
    per_listener: BTreeMap<Arc<str>, usize>,
    /// The unconfirmed connections that hold a slot, oldest first. Dropping a sender evicts its connection.
    unconfirmed: BTreeMap<u64, oneshot::Sender<()>>,
    /// The connections that hold no slot, by listener and oldest first. Dropping a sender evicts its connection.
    on_probation: BTreeMap<Arc<str>, BTreeMap<u64, oneshot::Sender<()>>>,
}

/// The listener and remote address that a connection is counted under.
#[derive(Clone)]
struct ConnectionOrigin {
    listener: ListenerQuota,
    address: IpAddr,
}

/// Whether a new connection can have a slot.
enum SlotAvailability {
    Free,
    /// A slot can be freed by evicting the unconfirmed connection with this number.
    HeldByUnconfirmed(u64),
}

/// The right of one connection to stay open. Dropping it frees the connection's slot.
pub struct ConnectionPermit {
    quotas: Arc<ConnectionQuotas>,
    number: u64,
    eviction: oneshot::Receiver<()>,
    origin: ConnectionOrigin,
    /// A reason why this connection may not stay as a client even if a slot is free. It may still stay as a node.
    client_refusal: Option<String>,
}

impl Limits {
    fn new(limits: &ConnectionLimits, max_descriptors: usize) -> Result<Self, String> {
        // Keep some file descriptors back for log segments, the quorum's files and connections to other nodes.
        let client_descriptors = max_descriptors - (max_descriptors / 2).min(4096 + max_descriptors / 8);
        let mut max_for_address = BTreeMap::new();
        for (host, &count) in &limits.host_overrides {
            let addresses = (host.as_str(), 0).to_socket_addrs();
            let addresses = addresses.map_err(|error| format!("max.connections.per.ip.overrides: {host}: {error}"))?;
            max_for_address.extend(addresses.map(|address| (address.ip().to_canonical(), count)));
        }
        Ok(Self {
            max_connections: limits.max_connections.min(client_descriptors),
            limit_name: if limits.max_connections <= client_descriptors {
                "max.connections"
            } else {
                "the limit on open files"
            },
            max_per_address: limits.max_per_address,
            address_overrides: max_for_address,
            creation_rate: limits.max_per_second.map(|rate| QuotaMeter::new(rate.into(), limits.rate_window)),
        })
    }
}

impl ConnectionQuotas {
    /// Creates the quotas. This blocks on DNS if `max.connections.per.ip.overrides` contains a host name.
    pub fn new(limits: &ConnectionLimits, max_descriptors: usize) -> Result<Arc<Self>, String> {
        let limits = Mutex::new(Arc::new(Limits::new(limits, max_descriptors)?));
        Ok(Arc::new(Self { max_descriptors, limits, state: Mutex::default() }))
    }

    /// Applies `limits` to new connections, and leaves the open ones alone. This blocks as [`Self::new`] does.
    pub fn set_limits(&self, limits: &ConnectionLimits) -> Result<(), String> {
        let limits = Arc::new(Limits::new(limits, self.max_descriptors)?);
        *self.limits.lock() = limits;
        Ok(())
    }

    pub fn creation_rate(&self) -> Option<QuotaMeter> {
        self.limits.lock().creation_rate.clone()
    }

    /// The most connections on probation for each listener. At this limit, a new one evicts the oldest.
    fn max_on_probation(&self) -> usize {
        (self.max_descriptors / 32).clamp(4, 512)
    }

    /// Admits a new connection, or returns why it must be closed. `client_refusal` is the caller's own reason, if any,
    /// for not accepting this connection as a client.
    pub fn admit(
        self: &Arc<Self>,
        listener: &ListenerQuota,
        address: IpAddr,
        client_refusal: Option<String>,
    ) -> Result<ConnectionPermit, String> {
        let state = &mut *self.state.lock();
        let (eviction_sender, eviction) = oneshot::channel();
        let number = state.permits_issued;
        let origin = ConnectionOrigin { listener: listener.clone(), address };
        state.permits_issued += 1;
        let slot = match &client_refusal {
            Some(reason) => Err(reason.clone()),
            None => self.find_slot(state, &origin),
        };
        match slot {
            Ok(SlotAvailability::Free) => {
                state.add(number, origin.clone());
                state.unconfirmed.insert(number, eviction_sender);
            }
            Err(reason) if !listener.is_for_nodes => return Err(reason),
            _ => {
                let waiting = state.on_probation.entry(listener.name.clone()).or_default();
                if waiting.len() >= self.max_on_probation() {
                    waiting.pop_first();
                }
                waiting.insert(number, eviction_sender);
            }
        }
        Ok(ConnectionPermit { quotas: self.clone(), number, eviction, origin, client_refusal })
    }

    /// Finds a slot for a connection from this origin, or returns which limit it would exceed.
    fn find_slot(
        &self,
        state: &ConnectionTable,
        ConnectionOrigin { listener, address }: &ConnectionOrigin,
    ) -> Result<SlotAvailability, String> {
        let limits = self.limits.lock().clone();
        let max_for_address = limits.address_overrides.get(address).copied().unwrap_or(limits.max_per_address);
        if state.per_address.get(address).copied().unwrap_or(0) >= max_for_address {
            return Err(format!("its address has {max_for_address} connections, which is max.connections.per.ip"));
        }
        let is_listener_full = state.per_listener.get(&listener.name).copied().unwrap_or(0) >= listener.max_connections;
        if !is_listener_full && state.counted.len() < limits.max_connections {
            return Ok(SlotAvailability::Free);
        }
        // If the listener itself is full, only evicting one of its own connections helps.
        let frees_a_slot = |number: &u64| {
            !is_listener_full || state.counted.get(number).is_some_and(|origin| origin.listener.name == listener.name)
        };
        match state.unconfirmed.keys().copied().find(frees_a_slot) {
            Some(oldest) => Ok(SlotAvailability::HeldByUnconfirmed(oldest)),
            None if is_listener_full => {
                Err(format!("there are {} connections, which is max.connections", listener.max_connections))
            }
            None => Err(format!(
                "there are {} connections, and {} allows no more",
                limits.max_connections, limits.limit_name
            )),
        }
    }
}

impl ConnectionTable {
    fn add(&mut self, number: u64, origin: ConnectionOrigin) {
        *self.per_address.entry(origin.address).or_default() += 1;
        *self.per_listener.entry(origin.listener.name.clone()).or_default() += 1;
        self.counted.insert(number, origin);
    }

    fn remove(&mut self, number: u64) {
        self.unconfirmed.remove(&number);
        for waiting in self.on_probation.values_mut() {
            waiting.remove(&number);
        }
        if let Some(ConnectionOrigin { listener, address }) = self.counted.remove(&number) {
            self.per_listener.entry(listener.name).and_modify(|count| *count -= 1);
            self.per_address.entry(address).and_modify(|count| *count -= 1);
            if self.per_address.get(&address) == Some(&0) {
                self.per_address.remove(&address);
            }
        }
    }
}

impl ConnectionPermit {
    /// The connection's number. Connections are numbered in the order in which they were opened.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Runs `work`, but fails if this connection is evicted first.
    pub async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> Result<T, String> {
        tokio::select! {
            biased;
            _ = &mut self.eviction => Err(Self::EVICTED.to_owned()),
            done = work => Ok(done),
        }
    }

    /// Confirms the connection as a client's, after which it is never evicted. Fails if it was already evicted, or no
    /// slot can be found for it.
    pub fn confirm_as_client(&mut self) -> Result<(), String> {
        if let Some(reason) = self.client_refusal.take() {
            return Err(reason);
        }
        let state = &mut *self.quotas.state.lock();
        let holds_slot = state.unconfirmed.remove(&self.number).is_some();
        if !holds_slot {
            let waiting = state.on_probation.get_mut(&self.origin.listener.name);
            if waiting.and_then(|waiting| waiting.remove(&self.number)).is_none() {
                return Err(Self::EVICTED.to_owned());
            }
            if let SlotAvailability::HeldByUnconfirmed(oldest) = self.quotas.find_slot(state, &self.origin)? {
                state.remove(oldest);
            }
            state.add(self.number, self.origin.clone());
        }
        Ok(())
    }

    const EVICTED: &str = "it had not yet logged in and sent a request, and a newer connection needed its place";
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
        let limits = Limits {
            max_connections: 1,
            limit_name: "",
            max_per_address: 9,
            address_overrides: BTreeMap::new(),
            creation_rate: None,
        };
        // Four connections may be on probation.
        let quotas = Arc::new(ConnectionQuotas {
            max_descriptors: 0,
            limits: Mutex::new(limits.into()),
            state: Mutex::default(),
        });
        let listener = ListenerQuota { name: "any".into(), max_connections: 9, is_for_nodes: false };
        let admit = || quotas.admit(&listener, [127, 0, 0, 1].into(), None);

        let [mut first, mut second, _third, _fourth, _fifth, mut last] = [(); 6].map(|()| admit().unwrap());
        assert_eq!(
            [first.confirm_as_client().is_ok(), second.confirm_as_client().is_ok(), last.confirm_as_client().is_ok()],
            [true, false, false]
        );
        assert!(admit().is_err());
        drop(first);
        let [mut silent, mut on_probation] = [(); 2].map(|()| admit().unwrap());
        assert_eq!([on_probation.confirm_as_client().is_ok(), silent.confirm_as_client().is_ok()], [true, false]);
    }
}
