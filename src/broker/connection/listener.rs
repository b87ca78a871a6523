//! Letting connections in, and telling clients from nodes.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Listener, Socket, Task};
use floodmark_peer::{Lane, PeerError, is_hello, refuse_hello};
use floodmark_security::{Access, Entrance, Guest, Meter, QuotaKind, Terms, Ticket};
use tokio::time::sleep;

use super::Conversation;
use crate::api;
use crate::broker::Broker;

/// A connection that would have to wait longer for its turn is closed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub fn listen(broker: &Arc<Broker>, entrance: Arc<Entrance>, listener: Box<dyn Listener>) -> Task {
    let (host, shared) = (broker.host.clone(), broker.clone());
    let serve = move |socket: Socket| {
        let turn = take_turn(&shared, socket.remote.ip());
        let ticket = entrance.issue_ticket(socket.remote, turn.clone().err())?;
        Some(serve(shared.clone(), entrance.clone(), socket, ticket, turn.unwrap_or_default()))
    };
    broker.host.spawn(async move { host.serve(listener, serve).await })
}

/// How long a new client must wait, for the sake of the rates at which connections may come.
fn take_turn(broker: &Broker, address: IpAddr) -> Result<Duration, String> {
    let quota = broker.replicas.image().access.quotas.of_address(address);
    let of_address =
        quota.map(|quota| broker.meters.get(QuotaKind::Connections, quota, broker.config.quota_windows.one));
    let meters = || of_address.iter().chain(&broker.connection_rate);
    match meters().map(|meter| meter.charge(1.0)).max().unwrap_or_default() {
        wait if wait <= LONGEST_WAIT => Ok(wait),
        _ => {
            meters().for_each(|meter: &Meter| meter.refund(1.0));
            Err("connections come faster than max.connection.creation.rate or its address's quota allows".to_owned())
        }
    }
}

async fn serve(broker: Arc<Broker>, entrance: Arc<Entrance>, socket: Socket, mut ticket: Ticket, wait: Duration) {
    let terms = Terms {
        max_frame_bytes: broker.config.connections.max_request_bytes,
        budget: Some(broker.request_memory.clone()),
        patience: broker.config.connections.max_idle,
        access: &|| broker.replicas.image().access.clone(),
        answer_early: &|frame| {
            if is_hello(&frame) { Err(refuse_hello()) } else { Ok(api::answer_before_login(&broker, frame)?) }
        },
    };
    let Some(guest) = entrance.receive(socket, &mut ticket, terms).await else { return };
    let Some(login) = guest.session.stored_login() else {
        return serve_guest(&broker, &entrance, guest, ticket, wait).await;
    };
    let remote = guest.remote;
    let user = guest.session.caller().principal.clone();
    let mut users = broker.users.subscribe();
    // The channel lags the image for a moment, and may not yet have a user who has only just been created.
    let is_revoked = |_: &Access| login.is_revoked(&broker.replicas.image().access);
    tokio::select! {
        biased;
        () = users.wait_until(is_revoked) => entrance.report(remote, format_args!("{user} has been deleted")),
        () = serve_guest(&broker, &entrance, guest, ticket, wait) => {}
    }
}

async fn serve_guest(broker: &Broker, entrance: &Entrance, guest: Guest, mut ticket: Ticket, wait: Duration) {
    let remote = guest.remote;
    if is_hello(&guest.first_frame) {
        drop(ticket);
        let Err(error) = Box::pin(serve_node(broker, entrance, guest)).await;
        return tracing::debug!("closed the connection from {remote}: {error}");
    }
    if let Err(reason) = ticket.settle() {
        return entrance.report(remote, reason);
    }
    if !wait.is_zero() {
        sleep(wait).await;
    }
    Conversation::run(broker, entrance, ticket.number(), guest).await;
}

async fn serve_node(broker: &Broker, entrance: &Entrance, guest: Guest) -> Result<Infallible, PeerError> {
    let is_for_brokers = **entrance.name() == broker.config.listeners.inter_broker;
    let lanes: &[Lane] = if is_for_brokers { &[Lane::Replication, Lane::Transactions, Lane::Inspection] } else { &[] };
    let acls = broker.replicas.image().access.acls.clone();
    let accepted = broker.peers.accept(guest, lanes, &acls).await?;
    drop(acls);
    match accepted {
        (connection, Lane::Transactions) => broker.serve_errands(connection).await,
        (connection, Lane::Inspection) => broker.inspector.serve_questions(connection).await,
        (connection, _) => broker.replicas.serve_follower(connection).await,
    }
}
