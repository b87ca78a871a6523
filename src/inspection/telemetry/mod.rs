//! Client telemetry (KIP-714): telling each client which metrics to push, and keeping what it has pushed last.
//!
//! A client asks for its subscription, and then pushes at the interval that it was given. It may change brokers at any
//! time, so its subscription id depends only on what every broker knows.

mod otlp;
mod series;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ClientIdentity, MetricsSubscription, Overrides};
use floodmark_metadata::MetadataImage;
use floodmark_security::Principal;
use floodmark_wire::{ErrorCode, native, records};
use tokio::time::Instant;

use series::Series;
pub use series::{PushedSeries, SeriesKey};

/// The most clients that are remembered, as in Kafka. One more takes the place of the one that expires first.
const MAX_CLIENTS: usize = 16_384;
/// The most series of all clients together.
const MAX_SERIES: usize = 50_000;
/// As in Kafka, no client gets a longer interval. One that no subscription applies to asks again after it.
const MAX_PUSH_INTERVAL: Duration = Duration::from_secs(300);
/// A client is forgotten after three of its intervals, but no sooner than this.
const MIN_CLIENT_LIFETIME: Duration = Duration::from_secs(60);

/// The clients that have asked this broker for their subscription, or pushed to it.
#[derive(Default)]
pub struct ClientTelemetry {
    /// The subscriptions, each with the settings that it was parsed from.
    subscriptions: Vec<(Arc<Overrides>, Option<MetricsSubscription>)>,
    /// Rises whenever the subscriptions change.
    generation: u64,
    clients: BTreeMap<ClientKey, ClientState>,
    by_expiry: BTreeSet<(Instant, ClientKey)>,
    series_count: usize,
    /// How many points have been left out because of a limit.
    pub dropped_points: u64,
}

/// A client's principal and instance id. With the principal, nobody can replace the metrics of another user's client.
pub type ClientKey = (Principal, u128);

/// What one client is asked to push: the union of the subscriptions that apply to it.
#[derive(Clone)]
pub struct ClientSubscription {
    pub id: i32,
    pub metrics: Arc<[String]>,
    pub push_interval: Duration,
}

/// Who sends a request, and when.
pub struct TelemetryRequest<'a> {
    pub key: ClientKey,
    pub identity: &'a ClientIdentity,
    pub image: &'a MetadataImage,
    pub now: Instant,
}

struct ClientState {
    client_id: String,
    subscription: ClientSubscription,
    generation: u64,
    asked_at: Option<Instant>,
    pushed_at: Option<Instant>,
    /// Whether the last push failed in a way that the client mends by asking for its subscription again.
    must_ask_again: bool,
    has_terminated: bool,
    expires_at: Instant,
    series: Series,
}

impl ClientTelemetry {
    /// Fails if the client asks again within its interval, without having been told to.
    pub fn subscribe(&mut self, request: &TelemetryRequest<'_>) -> Result<ClientSubscription, ErrorCode> {
        let client = self.find_client(request);
        if !client.must_ask_again && client.is_within_interval(client.asked_at.max(client.pushed_at), request.now) {
            return Err(ErrorCode::ThrottlingQuotaExceeded);
        }
        client.asked_at = Some(request.now);
        client.must_ask_again = false;
        Ok(client.subscription.clone())
    }

    /// Checks that the client may push now. A terminating push is its last, and may come at any time.
    pub fn admit_push(
        &mut self,
        request: &TelemetryRequest<'_>,
        subscription_id: i32,
        is_terminating: bool,
        is_codec_known: bool,
    ) -> Result<ClientSubscription, ErrorCode> {
        let client = self.find_client(request);
        if client.has_terminated {
            return Err(ErrorCode::InvalidRequest);
        }
        client.has_terminated = is_terminating;
        // The first push after a client has asked comes at a random time within the interval.
        let is_early = client.pushed_at >= client.asked_at && client.is_within_interval(client.pushed_at, request.now);
        if is_early && !is_terminating {
            return Err(ErrorCode::ThrottlingQuotaExceeded);
        }
        client.pushed_at = Some(request.now);
        let refusal = if subscription_id != client.subscription.id {
            Some(ErrorCode::UnknownSubscriptionId)
        } else {
            (!is_codec_known).then_some(ErrorCode::UnsupportedCompressionType)
        };
        client.must_ask_again = refusal.is_some();
        refusal.map_or(Ok(client.subscription.clone()), Err)
    }

    /// Keeps the series of a push that [`Self::admit_push`] has admitted.
    pub fn store(&mut self, key: &ClientKey, mut pushed: PushedSeries) {
        let Some(client) = self.clients.get_mut(key) else { return };
        self.series_count -= client.series.len();
        client.series = pushed.apply_to(&client.series, MAX_SERIES - self.series_count);
        self.series_count += client.series.len();
        self.dropped_points += pushed.dropped;
    }

    /// Every series, with its client's key and client id, and its value.
    pub fn series(&mut self, now: Instant) -> impl Iterator<Item = (&ClientKey, &str, &SeriesKey, f64)> {
        self.forget_clients(now, MAX_CLIENTS);
        self.clients.iter().flat_map(|(key, client)| {
            client.series.iter().map(move |(series, &value)| (key, client.client_id.as_str(), series, value))
        })
    }

    /// Finds or adds the client, and puts off its expiry. A client starts afresh when the subscriptions have changed.
    fn find_client(
        &mut self,
        TelemetryRequest { key, identity, image, now }: &TelemetryRequest<'_>,
    ) -> &mut ClientState {
        self.refresh_subscriptions(image);
        let known = self.remove_client(key).filter(|client| client.generation == self.generation);
        self.forget_clients(*now, MAX_CLIENTS - 1);
        let mut client = known.unwrap_or_else(|| ClientState {
            client_id: identity[0].clone(),
            subscription: self.subscription_for(key.1, identity),
            generation: self.generation,
            asked_at: None,
            pushed_at: None,
            must_ask_again: false,
            has_terminated: false,
            expires_at: *now,
            series: Series::new(),
        });
        client.expires_at = *now + MIN_CLIENT_LIFETIME.max(3 * client.subscription.push_interval);
        self.by_expiry.insert((client.expires_at, key.clone()));
        self.series_count += client.series.len();
        self.clients.entry(key.clone()).or_insert(client)
    }

    fn remove_client(&mut self, key: &ClientKey) -> Option<ClientState> {
        let client = self.clients.remove(key)?;
        self.by_expiry.remove(&(client.expires_at, key.clone()));
        self.series_count -= client.series.len();
        Some(client)
    }

    /// Forgets the clients that have expired, and as many more as it takes to keep `max_count`.
    fn forget_clients(&mut self, now: Instant, max_count: usize) {
        while let Some((expires_at, key)) = self.by_expiry.first().cloned()
            && (expires_at <= now || self.clients.len() > max_count)
        {
            self.remove_client(&key);
        }
    }

    fn refresh_subscriptions(&mut self, image: &MetadataImage) {
        let stored = || image.subscriptions().map(|(_, settings)| settings);
        if !stored().eq(self.subscriptions.iter().map(|(settings, _)| settings)) {
            // The controller has checked the settings, so they parse.
            self.subscriptions =
                stored().map(|settings| (settings.clone(), MetricsSubscription::new(settings).ok())).collect();
            self.generation += 1;
        }
    }

    fn subscription_for(&self, instance_id: u128, identity: &ClientIdentity) -> ClientSubscription {
        let all = self.subscriptions.iter().filter_map(|(_, subscription)| subscription.as_ref());
        let matching = Vec::from_iter(all.filter(|subscription| subscription.applies_to(identity)));
        let mut metrics = BTreeSet::from_iter(matching.iter().flat_map(|subscription| &subscription.metrics));
        if metrics.iter().any(|prefix| *prefix == "*") {
            metrics.retain(|prefix| *prefix == "*");
        }
        let intervals = matching.iter().map(|subscription| subscription.push_interval);
        let push_interval = intervals.fold(MAX_PUSH_INTERVAL, Duration::min);
        let id = records::checksum(&native::encode(&(&metrics, push_interval, instance_id))) as i32;
        ClientSubscription { id, metrics: metrics.into_iter().cloned().collect(), push_interval }
    }
}

impl ClientState {
    fn is_within_interval(&self, since: Option<Instant>, now: Instant) -> bool {
        since.is_some_and(|since| now - since < self.subscription.push_interval)
    }
}
