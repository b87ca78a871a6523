//! Letting connections in, and telling clients from nodes.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Listener, Socket, Task};
use floodmark_peer::{Channel, PeerError, is_hello, refuse_hello};
use floodmark_security::{
    AcceptOptions, AccessMetadata, AuthenticatedConnection, ConnectionPermit, QuotaKind, QuotaMeter, SecureListener,
};
use tokio::time::sleep;

use super::ClientConnection;
use crate::api;
use crate::broker::Broker;

/// A connection that would have to wait longer for its turn is closed.
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);

pub fn listen(broker: &Arc<Broker>, entrance: Arc<SecureListener>, listener: Box<dyn Listener>) -> Task {
    let (host, shared) = (broker.host.clone(), broker.clone());
    let serve = move |socket: Socket| {
        let turn = charge_connection_rate(&shared, socket.remote.ip());
        let ticket = entrance.acquire_permit(socket.remote, turn.clone().err())?;
        Some(authenticate_and_serve(shared.clone(), entrance.clone(), socket, ticket, turn.unwrap_or_default()))
    };
    broker.host.spawn(async move { host.serve(listener, serve).await })
}

/// How long a new client must wait, for the sake of the rates at which connections may come.
fn charge_connection_rate(broker: &Broker, address: IpAddr) -> Result<Duration, String> {
    let quota = broker.replicas.image().access.quotas.for_address(address);
    let of_address = quota
        .map(|quota| broker.quota_meters.get(QuotaKind::Connections, quota, broker.config.quota_windows.single_window));
    let meters = || of_address.iter().chain(&broker.connection_rate);
    match meters().map(|meter| meter.charge(1.0)).max().unwrap_or_default() {
        wait if wait <= MAX_CONNECTION_DELAY => Ok(wait),
        _ => {
            meters().for_each(|meter: &QuotaMeter| meter.refund(1.0));
            Err("connections come faster than max.connection.creation.rate or its address's quota allows".to_owned())
        }
    }
}

async fn authenticate_and_serve(
    broker: Arc<Broker>,
    entrance: Arc<SecureListener>,
    socket: Socket,
    mut ticket: ConnectionPermit,
    wait: Duration,
) {
    let terms = AcceptOptions {
        max_frame_bytes: broker.config.connections.max_request_bytes,
        budget: Some(broker.request_memory.clone()),
        first_frame_timeout: broker.config.connections.max_idle,
        access: &|| broker.replicas.image().access.clone(),
        respond_before_login: &|frame| {
            if is_hello(&frame) { Err(refuse_hello()) } else { Ok(api::respond_before_authentication(&broker, frame)?) }
        },
    };
    let Some(guest) = entrance.accept(socket, &mut ticket, terms).await else { return };
    let Some(login) = guest.session.stored_login() else {
        return serve_authenticated(&broker, &entrance, guest, ticket, wait).await;
    };
    let remote = guest.remote;
    let user = guest.session.caller().principal.clone();
    let mut users = broker.users.subscribe();
    // The channel lags the image for a moment, and may not yet have a user who has only just been created.
    let is_revoked = |_: &AccessMetadata| login.is_revoked(&broker.replicas.image().access);
    tokio::select! {
        biased;
        () = users.wait_until(is_revoked) => entrance.log_closed_connection(remote, format_args!("{user} has been deleted")),
        () = serve_authenticated(&broker, &entrance, guest, ticket, wait) => {}
    }
}

async fn serve_authenticated(
    broker: &Broker,
    entrance: &SecureListener,
    guest: AuthenticatedConnection,
    mut ticket: ConnectionPermit,
    wait: Duration,
) {
    let remote = guest.remote;
    if is_hello(&guest.first_frame) {
        drop(ticket);
        let Err(error) = Box::pin(serve_node(broker, entrance, guest)).await;
        return tracing::debug!("closed the connection from {remote}: {error}");
    }
    if let Err(reason) = ticket.confirm_as_client() {
        return entrance.log_closed_connection(remote, reason);
    }
    if !wait.is_zero() {
        sleep(wait).await;
    }
    ClientConnection::run(broker, entrance, ticket.number(), guest).await;
}

async fn serve_node(
    broker: &Broker,
    entrance: &SecureListener,
    guest: AuthenticatedConnection,
) -> Result<Infallible, PeerError> {
    let is_for_brokers = **entrance.name() == broker.config.listeners.inter_broker;
    let lanes: &[Channel] =
        if is_for_brokers { &[Channel::Replication, Channel::Transactions, Channel::Inspection] } else { &[] };
    let acls = broker.replicas.image().access.acls.clone();
    let accepted = broker.peers.accept(guest, lanes, &acls).await?;
    drop(acls);
    match accepted {
        (connection, Channel::Transactions) => broker.serve_transaction_requests(connection).await,
        (connection, Channel::Inspection) => broker.inspector.serve_peer_requests(connection).await,
        (connection, _) => broker.replicas.serve_follower(connection).await,
    }
}
