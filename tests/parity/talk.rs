//! A conversation with a cluster of three, which keeps the replies that are to be compared.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use floodmark_client::Connection;
use floodmark_config::{ClientSecurity, Login};
use floodmark_host::{Address, os};
use floodmark_security::Dialer;
use floodmark_wire::guard::Guarded;
use tokio::time::{Instant, sleep};

use crate::harness::PATIENCE;
use crate::reply::{self, Replies};

pub trait Asked: Guarded<Response: Debug> {}

impl<R: Guarded<Response: Debug>> Asked for R {}

pub struct Talk {
    first_port: u16,
    pub node: i32,
    dialer: Dialer,
    connection: Connection,
    replies: Replies,
    /// Every reply that was noted, unmasked, under its API's key and version.
    pub verbatim: Vec<((i16, i16), String)>,
}

impl Talk {
    pub async fn new(first_port: u16) -> Self {
        let dialer = Dialer::default();
        let connection = connect(&dialer, first_port).await;
        Self { first_port, node: 1, dialer, connection, replies: Replies::new(), verbatim: Vec::new() }
    }

    /// By PLAIN, or with no user not at all. It also holds for later connections.
    pub async fn log_in(&mut self, user: Option<&str>) {
        let login =
            user.map(|user| Login::Plain { user: user.to_owned(), password: format!("{user}-password").into() });
        self.dialer = Dialer::open(&ClientSecurity { tls: None, login }).unwrap();
        self.turn_to(self.node).await;
    }

    /// Each API's key, with a version.
    pub fn covered(&self) -> BTreeSet<(i16, i16)> {
        self.verbatim.iter().map(|(api, _)| *api).collect()
    }

    pub async fn turn_to(&mut self, node: i32) {
        (self.node, self.connection) = (node, self.another_connection(node).await);
    }

    /// For a request whose answer has to wait for another.
    pub async fn another_connection(&self, node: i32) -> Connection {
        connect(&self.dialer, self.first_port + node as u16 - 1).await
    }

    pub fn take_replies(&mut self) -> Replies {
        std::mem::take(&mut self.replies)
    }

    pub fn note<R: Asked>(&mut self, step: &str, version: i16, response: &R::Response) {
        let key = (step.to_owned(), version);
        assert!(self.replies.iter().all(|(known, _)| *known != key), "{key:?} is asked twice");
        self.replies.push((key, reply::masked(response)));
        self.verbatim.push(((R::KEY, version), format!("{response:?}")));
    }

    pub async fn ask<R: Asked>(&mut self, step: &str, version: i16, request: R) -> R::Response {
        let response = self.connection.call(&request, version).await;
        let response = response.unwrap_or_else(|error| panic!("{step}, v{version}: {error}"));
        self.note::<R>(step, version, &response);
        response
    }

    /// At the newest version.
    pub async fn once<R: Asked>(&mut self, step: &str, request: R) -> R::Response {
        self.ask(step, R::VERSIONS.max, request).await
    }

    pub async fn each<R: Asked>(&mut self, step: &str, request: impl Fn(i16) -> R) {
        self.each_of(step, R::VERSIONS.min..=R::VERSIONS.max, request).await;
    }

    pub async fn each_of<R: Asked>(&mut self, step: &str, versions: RangeInclusive<i16>, request: impl Fn(i16) -> R) {
        for version in versions {
            self.ask(step, version, request(version)).await;
        }
    }

    /// Its reply is not compared.
    pub async fn quietly<R: Asked>(&mut self, version: i16, request: &R) -> R::Response {
        self.connection.call(request, version).await.unwrap()
    }

    /// Nor are these.
    pub async fn until<R: Asked>(
        &mut self,
        version: i16,
        request: &R,
        is_so: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let response = self.quietly(version, request).await;
            if is_so(&response) {
                return response;
            }
            assert!(Instant::now() < deadline, "still {response:?}");
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until every broker gives such a reply.
    pub async fn until_all<R: Asked>(&mut self, version: i16, request: &R, is_so: impl Fn(&R::Response) -> bool) {
        for node in [1, 2, 3, self.node] {
            self.turn_to(node).await;
            self.until(version, request, &is_so).await;
        }
    }
}

async fn connect(dialer: &Dialer, port: u16) -> Connection {
    Connection::dial(&os::current(), dialer, &Address::new("127.0.0.1", port), "parity").await.unwrap()
}
