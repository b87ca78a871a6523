//! Accepts connections on a broker listener, and tells Kafka clients from other nodes by their first frame.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use floodmark_host::{Listener, Socket, Task};
use floodmark_inspection::ClientSoftware;
use floodmark_peer::{AcceptOptions, AuthenticatedConnection, Channel, PeerError, SecureListener, is_hello};
use floodmark_security::{AccessMetadata, ConnectionPermit, QuotaKind};
use tokio::time::sleep;

use super::ClientConnection;
use crate::api;
use crate::broker::Broker;

/// The longest that a connection is delayed to keep within the connection rates. One that would wait longer is closed.
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);

/// Spawns the task that accepts and serves the connections of `listener`.
pub fn listen(broker: &Arc<Broker>, secure_listener: Arc<SecureListener>, listener: Box<dyn Listener>) -> Task {
    let host = broker.host.clone();
    let shared_broker = broker.clone();
    let serve = move |socket: Socket| {
        let delay = charge_connection_rate(&shared_broker, socket.remote.ip());
        // If the rate is exceeded, the listener gets the reason and decides whether the connection is refused.
        let permit = secure_listener.acquire_permit(socket.remote, delay.clone().err())?;
        Some(authenticate_and_serve(
            shared_broker.clone(),
            secure_listener.clone(),
            socket,
            permit,
            delay.unwrap_or_default(),
        ))
    };
    broker.host.spawn(async move { host.serve(listener, serve).await })
}

/// Charges a new connection to the broker's connection rate and to the quota of its address. Returns how long the
/// client must be delayed, or the reason for refusing it.
fn charge_connection_rate(broker: &Broker, address: IpAddr) -> Result<Duration, String> {
    let quota = broker.replicas.image().access.quotas.for_address(address);
    let address_meter = quota
        .map(|quota| broker.quota_meters.get(QuotaKind::Connections, quota, broker.config.quota_windows.single_window));
    let meters = || address_meter.iter().chain(&broker.connection_rate);
    let delay = meters().map(|meter| meter.charge(1.0)).max().unwrap_or_default();
    if delay <= MAX_CONNECTION_DELAY {
        return Ok(delay);
    }
    for meter in meters() {
        meter.refund(1.0);
    }
    Err("connections come faster than max.connection.creation.rate or its address's quota allows".to_owned())
}

/// Runs TLS and SASL on a new connection, then serves it. The connection is closed if its user is deleted.
async fn authenticate_and_serve(
    broker: Arc<Broker>,
    secure_listener: Arc<SecureListener>,
    socket: Socket,
    mut permit: ConnectionPermit,
    delay: Duration,
) {
    let software = OnceLock::new();
    let options = AcceptOptions {
        max_frame_bytes: broker.config.connections.max_request_bytes,
        budget: Some(broker.request_memory.clone()),
        first_frame_timeout: broker.config.connections.max_idle,
        access: &|| broker.replicas.image().access.clone(),
        respond_before_login: &|frame| Ok(api::respond_before_authentication(&broker, frame, &software)?),
    };
    let Some(connection) = secure_listener.accept(socket, &mut permit, options).await else { return };
    let software = software.into_inner();
    let Some(login) = connection.session.stored_login() else {
        return serve_authenticated(&broker, &secure_listener, connection, permit, delay, software).await;
    };
    let remote = connection.remote;
    let user = connection.session.caller().principal.clone();
    let mut users = broker.users.subscribe();
    // The watch only wakes this task; the check reads the image. The watch lags the image for a moment, and may not yet
    // have a user who was only just created.
    let is_revoked = |_: &AccessMetadata| login.is_revoked(&broker.replicas.image().access);
    tokio::select! {
        biased;
        () = users.wait_until(is_revoked) => {
            secure_listener.log_closed_connection(remote, format_args!("{user} has been deleted"));
        }
        () = serve_authenticated(&broker, &secure_listener, connection, permit, delay, software) => {}
    }
}

/// Serves an authenticated connection, as a node's or as a client's. Only a client is subject to `delay`.
async fn serve_authenticated(
    broker: &Broker,
    secure_listener: &SecureListener,
    mut connection: AuthenticatedConnection,
    mut permit: ConnectionPermit,
    delay: Duration,
    software_before_login: Option<ClientSoftware>,
) {
    let remote = connection.remote;
    if is_hello(&connection.first_frame) {
        // Nodes do not count against the limits on client connections.
        drop(permit);
        let Err(error) = Box::pin(serve_node(broker, secure_listener, connection)).await;
        tracing::debug!("closed the connection from {remote}: {error}");
        return;
    }
    if let Err(reason) = permit.confirm_as_client() {
        secure_listener.log_closed_connection(remote, reason);
        return;
    }
    if !delay.is_zero() {
        sleep(delay).await;
    }
    if let Some(hooks) = &broker.fault_hooks {
        hooks.admit_client().await;
        connection.frames = connection.frames.map_socket(|reader| hooks.wrap_client_reader(reader));
        connection.writer = hooks.wrap_client_writer(connection.writer);
    }
    ClientConnection::run(broker, secure_listener, permit.number(), connection, software_before_login).await;
}

/// Completes another node's handshake and serves the channel that it asks for. Only the inter-broker listener offers
/// any.
async fn serve_node(
    broker: &Broker,
    secure_listener: &SecureListener,
    connection: AuthenticatedConnection,
) -> Result<Infallible, PeerError> {
    let is_inter_broker = **secure_listener.name() == broker.config.listeners.inter_broker;
    let channels: &[Channel] =
        if is_inter_broker { &[Channel::Replication, Channel::Transactions, Channel::Inspection] } else { &[] };
    let acls = broker.replicas.image().access.acls.clone();
    let accepted = broker.peers.accept(connection, channels, &acls).await?;
    drop(acls);
    match accepted {
        (connection, Channel::Transactions) => broker.serve_transaction_requests(connection).await,
        (connection, Channel::Inspection) => broker.inspector.serve_peer_requests(connection).await,
        (connection, _) => broker.replicas.serve_follower(connection).await,
    }
}
