//! Connecting to a host by its name, when lookups are slow or some of its addresses are dead.
//!
//! Nodes give up on a connection after about a second, which a name server may well exceed. So a lookup outlives the
//! attempt that began it, and its answer is kept for the next. Every attempt still has the name looked up again, since a
//! restarted node may have a new address, but it waits only a moment for that before it uses the previous answer.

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

/// How long a new lookup is waited for when there is a previous answer.
const FRESH_ANSWER_WAIT: Duration = Duration::from_millis(50);
/// A lookup that takes this long is logged.
const SLOW_LOOKUP: Duration = Duration::from_millis(500);
/// The pause before a failed lookup is repeated, for the sake of connections that it was to confirm.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long one address may stay silent before the next is tried beside it, as in RFC 8305.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Resolver {
    /// These are the names of a cluster's nodes, so there are few.
    names: Mutex<BTreeMap<String, NameState>>,
    warnings: RateLimitedLog,
}

#[derive(Default)]
struct NameState {
    /// The last answer. It is kept when a later lookup fails.
    addresses: Vec<String>,
    /// The address to try first: the last that worked, or the one after the last that stayed silent.
    preferred: Option<String>,
    /// There is at most one at a time, so that attempts which give up cannot pile up threads.
    lookup: Option<NameLookup>,
    lookups_ended: u64,
    was_last_lookup_slow: bool,
    /// Why the last lookup failed, if it did.
    last_failure: Option<(ErrorKind, String)>,
    /// The connections that were made without waiting for a lookup, each with its address and a way to break it.
    unconfirmed: Vec<(String, oneshot::Sender<()>)>,
}

#[derive(Clone)]
struct NameLookup {
    started_at: Instant,
    has_ended: watch::Sender<bool>,
}

impl Host {
    /// Connects to the first of the host's addresses that accepts. The caller sets the time that this may take.
    pub async fn connect(&self, address: &Address) -> io::Result<Socket> {
        if address.host.parse::<IpAddr>().is_ok() {
            return self.network.connect(address).await;
        }
        let candidates = self.resolve(&address.host).await?;
        let (chosen, socket) = self.connect_to_any(address, candidates).await?;
        self.resolver.with_name(&address.host, |name| name.check_connection(chosen, socket))
    }

    async fn resolve(&self, host_name: &str) -> io::Result<Vec<String>> {
        let lookup = self.current_or_new_lookup(host_name);
        let mut has_ended = lookup.has_ended.subscribe();
        let answer = has_ended.wait_until(|&has_ended| has_ended);
        match self.resolver.with_name(host_name, |name| name.max_lookup_wait()) {
            None => answer.await,
            Some(Duration::ZERO) => {}
            Some(wait) => drop(timeout_at(lookup.started_at + wait, answer).await),
        }
        self.resolver.with_name(host_name, |name| name.candidates())
    }

    /// Begins one unless there is one.
    fn current_or_new_lookup(&self, host_name: &str) -> NameLookup {
        let begin = || {
            // On the control plane, whose blocking threads are not those that sync the logs.
            self.on_plane(Plane::Control).spawn(self.clone().look_up_until_confirmed(host_name.to_owned())).detach();
            NameLookup::begin()
        };
        self.resolver.with_name(host_name, |name| name.lookup.get_or_insert_with(begin).clone())
    }

    /// A connection that stays open has nobody dial its name again, so a lookup that fails is repeated here.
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

    async fn look_up(&self, host_name: &str) -> io::Result<Vec<String>> {
        let began = Instant::now();
        let mut lookup = pin!(self.network.look_up(host_name));
        let complaints = &self.resolver.warnings;
        let answer = match timeout(SLOW_LOOKUP, &mut lookup).await {
            Ok(answer) => answer,
            Err(_) => {
                // Said now, since the lookup may never end.
                warn_rate_limited!(
                    complaints,
                    "name lookups are slow: that of {host_name} has taken over {SLOW_LOOKUP:?}"
                );
                lookup.await
            }
        };
        if let Err(error) = &answer
            && began.elapsed() >= SLOW_LOOKUP
        {
            warn_rate_limited!(
                complaints,
                "the lookup of {host_name} has failed after {:.1?}: {error}",
                began.elapsed()
            );
        }
        answer
    }

    /// Returns the address that accepted, with the connection to it.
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
                    // A refusal says that the process is gone, which is more than an unusable address says.
                    Some(Err(_)) if failure.kind() == ErrorKind::ConnectionRefused => {}
                    Some(Err(error)) => failure = error,
                    None => return Err(failure),
                },
                () = sleep(NEXT_ADDRESS_DELAY), if untried.peek().is_some() => {
                    // If the caller gives up first, its next attempt does not begin with the silent address.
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
    /// How long a lookup is worth waiting for, from its beginning. `None` if there is nothing to use instead.
    fn max_lookup_wait(&self) -> Option<Duration> {
        let wait = if self.was_last_lookup_slow { Duration::ZERO } else { FRESH_ANSWER_WAIT };
        (!self.addresses.is_empty()).then_some(wait)
    }

    fn candidates(&self) -> io::Result<Vec<String>> {
        if let Some((kind, cause)) = self.last_failure.clone().filter(|_| self.addresses.is_empty()) {
            return Err(io::Error::new(kind, cause));
        }
        let mut candidates = self.addresses.clone();
        let first = candidates.iter().position(|candidate| Some(candidate) == self.preferred.as_ref());
        candidates.rotate_left(first.unwrap_or(0));
        Ok(candidates)
    }

    /// Returns how many lookups have now ended.
    fn end_lookup(&mut self, answer: io::Result<Vec<String>>) -> u64 {
        self.last_failure = answer.as_ref().err().map(|error| (error.kind(), error.to_string()));
        if let Ok(addresses) = answer {
            for (address, breaker) in self.unconfirmed.drain(..) {
                if !addresses.contains(&address) {
                    // It fails only if the connection has been closed already.
                    let _ = breaker.send(());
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

    /// Returns whether a lookup is to be repeated. It is not if another has begun since, whose task then does that.
    fn begin_retry(&mut self, lookups_ended: u64) -> bool {
        self.unconfirmed.retain(|(_, breaker)| !breaker.is_closed());
        let is_due = self.lookup.is_none() && self.lookups_ended == lookups_ended && !self.unconfirmed.is_empty();
        if is_due {
            self.lookup = Some(NameLookup::begin());
        }
        is_due
    }

    /// An old address may belong to another node by now, so a connection to one lasts only if a lookup still gives it.
    fn check_connection(&mut self, address: String, mut socket: Socket) -> io::Result<Socket> {
        let is_answer_current = self.lookup.is_none() && self.last_failure.is_none();
        if is_answer_current && !self.addresses.contains(&address) {
            return Err(address_changed_error());
        }
        if !is_answer_current {
            let (breaker, broken) = oneshot::channel();
            self.unconfirmed.retain(|(_, breaker)| !breaker.is_closed());
            self.unconfirmed.push((address.clone(), breaker));
            socket.reader = Box::new(UnconfirmedReader { reader: socket.reader, disconnect_signal: Some(broken) });
        }
        self.preferred = Some(address);
        Ok(socket)
    }
}

fn address_changed_error() -> io::Error {
    io::Error::new(ErrorKind::HostUnreachable, "the host has another address now")
}

/// Fails if a lookup shows that its connection goes to an address which the host no longer has.
struct UnconfirmedReader {
    reader: SocketReader,
    /// `None` once a lookup has answered.
    disconnect_signal: Option<oneshot::Receiver<()>>,
}

impl AsyncRead for UnconfirmedReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(broken) = &mut self.disconnect_signal
            && let Poll::Ready(signal) = Pin::new(broken).poll(context)
        {
            self.disconnect_signal = None;
            if signal.is_ok() {
                return Poll::Ready(Err(address_changed_error()));
            }
        }
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}
