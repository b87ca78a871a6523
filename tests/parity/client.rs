//! A conversation with a cluster of three, which keeps the replies that are to be compared.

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
use crate::harness::PATIENCE;

pub trait ComparableRequest: Guarded<Response: Debug> {}

impl<R: Guarded<Response: Debug>> ComparableRequest for R {}

pub struct ParityClient {
    first_port: u16,
    pub node: i32,
    connector: SecureConnector,
    connection: BrokerConnection,
    recorded: RecordedResponses,
    /// Every reply that was noted, unmasked, under its API's key and version.
    pub unmasked_responses: Vec<((i16, i16), String)>,
}

impl ParityClient {
    pub async fn new(first_port: u16) -> Self {
        let dialer = SecureConnector::default();
        let connection = connect(&dialer, first_port).await;
        Self {
            first_port,
            node: 1,
            connector: dialer,
            connection,
            recorded: RecordedResponses::new(),
            unmasked_responses: Vec::new(),
        }
    }

    /// By PLAIN, or with no user not at all. It also holds for later connections.
    pub async fn log_in(&mut self, user: Option<&str>) {
        let login =
            user.map(|user| Login::Plain { user: user.to_owned(), password: format!("{user}-password").into() });
        self.connector = SecureConnector::open(&ClientSecurity { tls: None, login }).unwrap();
        self.connect_to(self.node).await;
    }

    /// Each API's key, with a version.
    pub fn covered_versions(&self) -> BTreeSet<(i16, i16)> {
        self.unmasked_responses.iter().map(|(api, _)| *api).collect()
    }

    pub async fn connect_to(&mut self, node: i32) {
        (self.node, self.connection) = (node, self.open_connection(node).await);
    }

    /// For a request whose answer has to wait for another.
    pub async fn open_connection(&self, node: i32) -> BrokerConnection {
        connect(&self.connector, self.first_port + node as u16 - 1).await
    }

    pub fn take_recorded(&mut self) -> RecordedResponses {
        std::mem::take(&mut self.recorded)
    }

    pub fn record_response<R: ComparableRequest>(&mut self, step: &str, version: i16, response: &R::Response) {
        let key = (step.to_owned(), version);
        assert!(self.recorded.iter().all(|(known, _)| *known != key), "{key:?} is asked twice");
        self.recorded.push((key, comparison::to_masked_json(response)));
        self.unmasked_responses.push(((R::KEY, version), format!("{response:?}")));
    }

    pub async fn record_at<R: ComparableRequest>(&mut self, step: &str, version: i16, request: R) -> R::Response {
        let response = self.connection.call(&request, version).await;
        let response = response.unwrap_or_else(|error| panic!("{step}, v{version}: {error}"));
        self.record_response::<R>(step, version, &response);
        response
    }

    /// At the newest version.
    pub async fn record_latest<R: ComparableRequest>(&mut self, step: &str, request: R) -> R::Response {
        self.record_at(step, R::VERSIONS.max, request).await
    }

    pub async fn record_all_versions<R: ComparableRequest>(&mut self, step: &str, request: impl Fn(i16) -> R) {
        self.record_versions(step, R::VERSIONS.min..=R::VERSIONS.max, request).await;
    }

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

    /// Its reply is not compared.
    pub async fn call_unrecorded<R: ComparableRequest>(&mut self, version: i16, request: &R) -> R::Response {
        self.connection.call(request, version).await.unwrap()
    }

    /// Nor are these.
    pub async fn retry_until<R: ComparableRequest>(
        &mut self,
        version: i16,
        request: &R,
        is_so: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let response = self.call_unrecorded(version, request).await;
            if is_so(&response) {
                return response;
            }
            assert!(Instant::now() < deadline, "still {response:?}");
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until every broker gives such a reply.
    pub async fn retry_on_all_brokers_until<R: ComparableRequest>(
        &mut self,
        version: i16,
        request: &R,
        is_so: impl Fn(&R::Response) -> bool,
    ) {
        for node in [1, 2, 3, self.node] {
            self.connect_to(node).await;
            self.retry_until(version, request, &is_so).await;
        }
    }
}

async fn connect(dialer: &SecureConnector, port: u16) -> BrokerConnection {
    BrokerConnection::connect(&os::current(), dialer, &Address::new("127.0.0.1", port), "parity").await.unwrap()
}
