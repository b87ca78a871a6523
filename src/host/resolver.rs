//! Connecting to a host by its name, when lookups are slow or some of its addresses are dead.
//!
//! Nodes give up on a connection after about a second, and a DNS lookup can take longer. So a lookup outlives the
//! connection attempt that started it, and its result is cached for the next attempt. Every attempt still starts a new
//! lookup, since a restarted node may have a new address, but waits for it only briefly before using the cached result.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Address, Host, Plane, RateLimitedLog, Socket, SocketReader, warn_rate_limited, watch};

/// How long to wait for a new lookup when there is a cached result to fall back on.
const FRESH_ANSWER_WAIT: Duration = Duration::from_millis(50);
/// A lookup that takes this long is logged.
const SLOW_LOOKUP: Duration = Duration::from_millis(500);
/// The delay before a failed lookup is retried on behalf of connections whose address is still unconfirmed.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long to wait for one address to respond before also trying the next, as in RFC 8305.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

/// The cache of DNS lookups for one machine.
#[derive(Default)]
pub(crate) struct Resolver {
    /// The state of each host name. Entries are never removed: these are the names of a cluster's nodes, so there are
    /// few.
    names: Mutex<BTreeMap<String, NameState>>,
    warnings: RateLimitedLog,
}

/// What is known about one host name.
#[derive(Default)]
struct NameState {
    /// The result of the last successful lookup. It is kept when a later lookup fails.
    addresses: Vec<String>,
    /// The address to try first: the last one that worked, or the one after the last that did not respond.
    preferred: Option<String>,
    /// The lookup in progress. There is at most one, so that attempts which give up cannot pile up threads.
    lookup: Option<NameLookup>,
    lookups_ended: u64,
    was_last_lookup_slow: bool,
    /// Why the last lookup failed, if it did.
    last_failure: Option<(ErrorKind, String)>,
    /// The connections that were made to a cached address, each with that address and a sender that disconnects it.
    unconfirmed: Vec<(String, oneshot::Sender<()>)>,
}

/// A lookup in progress, which any number of connection attempts can wait for.
#[derive(Clone)]
struct NameLookup {
    started_at: Instant,
    has_ended: watch::Sender<bool>,
}

impl Host {
    /// Connects to the first of the host's addresses that accepts. There is no timeout: the caller must set one.
    pub async fn connect(&self, address: &Address) -> io::Result<Socket> {
        if address.host.parse::<IpAddr>().is_ok() {
            return self.network.connect(address).await;
        }
        let candidates = self.resolve(&address.host).await?;
        let (chosen, socket) = self.connect_to_any(address, candidates).await?;
        self.resolver.with_name(&address.host, |name| name.check_connection(chosen, socket))
    }

    /// Returns the addresses to try, from a new lookup if that finishes in time and otherwise from the cache.
    async fn resolve(&self, host_name: &str) -> io::Result<Vec<String>> {
        let lookup = self.current_or_new_lookup(host_name);
        let mut has_ended = lookup.has_ended.subscribe();
        let answer = has_ended.wait_until(|&has_ended| has_ended);
        match self.resolver.with_name(host_name, |name| name.max_lookup_wait()) {
            None => answer.await,
            Some(Duration::ZERO) => {}
            // On a timeout, the cached addresses are used.
            Some(wait) => drop(timeout_at(lookup.started_at + wait, answer).await),
        }
        self.resolver.with_name(host_name, |name| name.candidates())
    }

    /// Returns the lookup in progress for `host_name`, starting one if there is none.
    fn current_or_new_lookup(&self, host_name: &str) -> NameLookup {
        let begin = || {
            // Use the control plane, so that a slow lookup does not occupy a blocking thread that flushes the logs.
            self.on_plane(Plane::Control).spawn(self.clone().look_up_until_confirmed(host_name.to_owned())).detach();
            NameLookup::begin()
        };
        self.resolver.with_name(host_name, |name| name.lookup.get_or_insert_with(begin).clone())
    }

    /// Looks up `host_name`, and retries after a failure for as long as connections are waiting to be confirmed.
    /// Without the retry, a connection that stays open would never cause another lookup.
    async fn look_up_until_confirmed(self, host_name: String) {
        loop {
            let answer = self.look_up(&host_name).await;
            let has_failed = answer.is_err();
            let lookups_ended = self.resolver.with_name(&host_name, |name| name.end_lookup(answer));
            if !has_failed {
                return;
            }
            sleep(RETRY_PAUSE).await;
            if !self.resolver.with_name(&host_name, |name| name.begin_retry(lookups_ended)) {
                return;
            }
        }
    }

    /// Runs one lookup, and logs a warning if it is slow.
    async fn look_up(&self, host_name: &str) -> io::Result<Vec<String>> {
        let started_at = Instant::now();
        let mut lookup = pin!(self.network.look_up(host_name));
        let warnings = &self.resolver.warnings;
        let answer = match timeout(SLOW_LOOKUP, &mut lookup).await {
            Ok(answer) => answer,
            Err(_) => {
                // Log before waiting further, since the lookup may never end.
                warn_rate_limited!(
                    warnings,
                    "name lookups are slow: looking up {host_name} has taken over {SLOW_LOOKUP:?}"
                );
                lookup.await
            }
        };
        if let Err(error) = &answer
            && started_at.elapsed() >= SLOW_LOOKUP
        {
            warn_rate_limited!(
                warnings,
                "the lookup of {host_name} has failed after {:.1?}: {error}",
                started_at.elapsed()
            );
        }
        answer
    }

    /// Tries the candidates in order, overlapping slow attempts. Returns the address that accepted, and the connection.
    async fn connect_to_any(&self, address: &Address, candidates: Vec<String>) -> io::Result<(String, Socket)> {
        let attempt = async |candidate: String| {
            let socket = self.network.connect(&Address::new(&candidate, address.port)).await?;
            io::Result::Ok((candidate, socket))
        };
        let mut untried = candidates.into_iter().peekable();
        let mut attempts = FuturesUnordered::new();
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        loop {
            attempts.extend(untried.next().map(attempt));
            tokio::select! {
                biased;
                outcome = attempts.next() => match outcome {
                    Some(Ok(connected)) => return Ok(connected),
                    // Keep a refusal over any later error: it shows that the process is gone, which the caller acts on.
                    Some(Err(_)) if failure.kind() == ErrorKind::ConnectionRefused => {}
                    Some(Err(error)) => failure = error,
                    None => return Err(failure),
                },
                () = sleep(NEXT_ADDRESS_DELAY), if untried.peek().is_some() => {
                    // If the caller times out, its next attempt must not begin with the unresponsive address again.
                    self.resolver.with_name(&address.host, |name| name.preferred = untried.peek().cloned());
                }
            }
        }
    }
}

impl NameLookup {
    fn begin() -> Self {
        Self { started_at: Instant::now(), has_ended: watch::Sender::new(false) }
    }
}

impl Resolver {
    fn with_name<T>(&self, host_name: &str, work: impl FnOnce(&mut NameState) -> T) -> T {
        work(self.names.lock().entry(host_name.to_owned()).or_default())
    }
}

impl NameState {
    /// How long to wait for a lookup, counted from its start. `None` means no limit, since nothing is cached.
    fn max_lookup_wait(&self) -> Option<Duration> {
        let wait = if self.was_last_lookup_slow { Duration::ZERO } else { FRESH_ANSWER_WAIT };
        (!self.addresses.is_empty()).then_some(wait)
    }

    /// Returns the cached addresses with the preferred one first, or the last lookup's error if there are none.
    fn candidates(&self) -> io::Result<Vec<String>> {
        if let Some((kind, cause)) = self.last_failure.clone().filter(|_| self.addresses.is_empty()) {
            return Err(io::Error::new(kind, cause));
        }
        let mut candidates = self.addresses.clone();
        let first = candidates.iter().position(|candidate| Some(candidate) == self.preferred.as_ref());
        candidates.rotate_left(first.unwrap_or(0));
        Ok(candidates)
    }

    /// Stores a lookup's result, and disconnects unconfirmed connections to addresses that the host no longer has.
    /// Returns how many lookups have ended, including this one.
    fn end_lookup(&mut self, answer: io::Result<Vec<String>>) -> u64 {
        self.last_failure = answer.as_ref().err().map(|error| (error.kind(), error.to_string()));
        if let Ok(addresses) = answer {
            for (address, disconnect) in self.unconfirmed.drain(..) {
                if !addresses.contains(&address) {
                    // Sending fails only if the connection is already closed.
                    let _ = disconnect.send(());
                }
            }
            self.addresses = addresses;
        }
        if let Some(lookup) = self.lookup.take() {
            self.was_last_lookup_slow = lookup.started_at.elapsed() > FRESH_ANSWER_WAIT;
            lookup.has_ended.send(true);
        }
        self.lookups_ended += 1;
        self.lookups_ended
    }

    /// Starts a retry if one is still needed, and returns whether it did. If another lookup has started since the
    /// failed one, any retry is left to that lookup's task.
    fn begin_retry(&mut self, lookups_ended: u64) -> bool {
        self.unconfirmed.retain(|(_, disconnect)| !disconnect.is_closed());
        let is_due = self.lookup.is_none() && self.lookups_ended == lookups_ended && !self.unconfirmed.is_empty();
        if is_due {
            self.lookup = Some(NameLookup::begin());
        }
        is_due
    }

    /// Checks a new connection's address against the latest lookup, or arranges for that check once a lookup succeeds.
    /// A cached address may since have been given to another node, so the connection must not outlive a lookup that
    /// omits it.
    fn check_connection(&mut self, address: String, mut socket: Socket) -> io::Result<Socket> {
        let is_answer_current = self.lookup.is_none() && self.last_failure.is_none();
        if is_answer_current && !self.addresses.contains(&address) {
            return Err(address_changed_error());
        }
        if !is_answer_current {
            let (disconnect, disconnect_signal) = oneshot::channel();
            self.unconfirmed.retain(|(_, disconnect)| !disconnect.is_closed());
            self.unconfirmed.push((address.clone(), disconnect));
            socket.reader =
                Box::new(UnconfirmedReader { reader: socket.reader, disconnect_signal: Some(disconnect_signal) });
        }
        self.preferred = Some(address);
        Ok(socket)
    }
}

fn address_changed_error() -> io::Error {
    io::Error::new(ErrorKind::HostUnreachable, "the host has another address now")
}

/// A socket reader that fails if a lookup shows that the host no longer has the connection's address.
struct UnconfirmedReader {
    reader: SocketReader,
    /// Receives a message if the address is stale, and closes if it is confirmed. `None` once either has happened.
    disconnect_signal: Option<oneshot::Receiver<()>>,
}

impl AsyncRead for UnconfirmedReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(disconnect_signal) = &mut self.disconnect_signal
            && let Poll::Ready(signal) = Pin::new(disconnect_signal).poll(context)
        {
            self.disconnect_signal = None;
            if signal.is_ok() {
                return Poll::Ready(Err(address_changed_error()));
            }
        }
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}
