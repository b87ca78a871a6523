//! The client that scenarios use to send requests to a three-node cluster and to record the responses.
//!
//! A response is recorded under a step label and the request's version. The labels also appear in the files in
//! `kafka/`, so changing one means recording Kafka's responses again.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use floodmark_client::BrokerConnection;
use floodmark_config::{ClientSecurity, Login};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use floodmark_wire::guard::Guarded;
use tokio::time::{Instant, sleep};

use crate::comparison::{self, RecordedResponses};
use crate::harness::WAIT_TIMEOUT;

/// A request whose response can be compared, by way of its `Debug` output.
pub trait ComparableRequest: Guarded<Response: Debug> {}

impl<R: Guarded<Response: Debug>> ComparableRequest for R {}

/// A connection to one broker at a time, with the responses that have been recorded so far.
pub struct ParityClient {
    /// The client port of node 1. The other nodes have the ports that follow it.
    first_port: u16,
    /// The broker that the client is connected to.
    pub node: i32,
    connector: SecureConnector,
    connection: BrokerConnection,
    recorded: RecordedResponses,
    /// The unmasked `Debug` output of every recorded response, with its API key and version.
    pub unmasked_responses: Vec<((i16, i16), String)>,
}

impl ParityClient {
    pub async fn new(first_port: u16) -> Self {
        let connector = SecureConnector::default();
        let connection = connect(&connector, first_port).await;
        Self {
            first_port,
            node: 1,
            connector,
            connection,
            recorded: RecordedResponses::new(),
            unmasked_responses: Vec::new(),
        }
    }

    /// Reconnects and logs in as `user` with SASL/PLAIN, or without logging in if `user` is `None`. Later connections
    /// log in the same way.
    pub async fn log_in(&mut self, user: Option<&str>) {
        let login =
            user.map(|user| Login::Plain { user: user.to_owned(), password: format!("{user}-password").into() });
        self.connector = SecureConnector::open(&ClientSecurity { tls: None, login }).unwrap();
        self.connect_to(self.node).await;
    }

    /// Every pair of API key and version for which a response has been recorded.
    pub fn covered_versions(&self) -> BTreeSet<(i16, i16)> {
        self.unmasked_responses.iter().map(|(api, _)| *api).collect()
    }

    pub async fn connect_to(&mut self, node: i32) {
        self.node = node;
        self.connection = self.open_connection(node).await;
    }

    /// Connects to a listener that is not a broker's.
    pub async fn connect_to_port(&mut self, port: u16) {
        self.connection = connect(&self.connector, port).await;
    }

    /// Opens a separate connection, for a request whose response has to wait for another request.
    pub async fn open_connection(&self, node: i32) -> BrokerConnection {
        connect(&self.connector, self.first_port + node as u16 - 1).await
    }

    pub fn take_recorded(&mut self) -> RecordedResponses {
        std::mem::take(&mut self.recorded)
    }

    /// Records a response that the caller has already received, and perhaps normalized.
    pub fn record_response<R: ComparableRequest>(&mut self, step: &str, version: i16, response: &R::Response) {
        let key = (step.to_owned(), version);
        assert!(self.recorded.iter().all(|(recorded_key, _)| *recorded_key != key), "{key:?} is recorded twice");
        self.recorded.push((key, comparison::to_masked_json(response)));
        self.unmasked_responses.push(((R::KEY, version), format!("{response:?}")));
    }

    /// Sends `request` at `version`, and records the response.
    pub async fn record_at<R: ComparableRequest>(&mut self, step: &str, version: i16, request: R) -> R::Response {
        let response = self.connection.call(&request, version).await;
        let response = response.unwrap_or_else(|error| panic!("{step}, v{version}: {error}"));
        self.record_response::<R>(step, version, &response);
        response
    }

    /// Sends `request` at its newest version, and records the response.
    pub async fn record_latest<R: ComparableRequest>(&mut self, step: &str, request: R) -> R::Response {
        self.record_at(step, R::VERSIONS.max, request).await
    }

    /// Builds and sends a request for each version of its API, and records each response.
    pub async fn record_all_versions<R: ComparableRequest>(&mut self, step: &str, request: impl Fn(i16) -> R) {
        self.record_versions(step, R::VERSIONS.min..=R::VERSIONS.max, request).await;
    }

    /// Builds and sends a request for each of `versions`, and records each response.
    pub async fn record_versions<R: ComparableRequest>(
        &mut self,
        step: &str,
        versions: RangeInclusive<i16>,
        request: impl Fn(i16) -> R,
    ) {
        for version in versions {
            self.record_at(step, version, request(version)).await;
        }
    }

    /// Sends a request whose response is not compared, such as one that only sets up a step.
    pub async fn call_unrecorded<R: ComparableRequest>(&mut self, version: i16, request: &R) -> R::Response {
        self.connection.call(request, version).await.unwrap()
    }

    /// Repeats `request` until the response meets `condition`, and returns that response. Nothing is recorded.
    pub async fn retry_until<R: ComparableRequest>(
        &mut self,
        version: i16,
        request: &R,
        condition: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let response = self.call_unrecorded(version, request).await;
            if condition(&response) {
                return response;
            }
            assert!(Instant::now() < deadline, "timed out, and the last response was {response:?}");
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until every broker's response meets `condition`. Ends connected to the same broker as before.
    pub async fn retry_on_all_brokers_until<R: ComparableRequest>(
        &mut self,
        version: i16,
        request: &R,
        condition: impl Fn(&R::Response) -> bool,
    ) {
        for node in [1, 2, 3, self.node] {
            self.connect_to(node).await;
            self.retry_until(version, request, &condition).await;
        }
    }
}

async fn connect(connector: &SecureConnector, port: u16) -> BrokerConnection {
    BrokerConnection::connect(&os::current(), connector, &Address::new("127.0.0.1", port), "parity").await.unwrap()
}
