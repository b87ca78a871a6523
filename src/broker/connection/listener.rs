//! Accepts connections on a listener, and tells Kafka clients from other nodes by their first frame.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use floodmark_controller::Voter;
use floodmark_host::{Host, Listener, Socket, Task};
use floodmark_inspection::ClientSoftware;
use floodmark_peer::{AcceptOptions, AuthenticatedConnection, Channel, PeerError, SecureListener, is_hello};
use floodmark_security::{AccessMetadata, ConnectionPermit, QuotaKind};
use tokio::time::sleep;

use super::ClientConnection;
use crate::api;
use crate::broker::Broker;
use crate::server::Server;

/// The longest that a connection is delayed to keep within the connection rates. One that would wait longer is closed.
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);

/// Which of a node's roles a listener belongs to.
#[derive(Clone)]
pub enum ListenerRole {
    Broker(Arc<Broker>),
    Controller(Arc<Server>, Arc<Voter>),
}

impl ListenerRole {
    fn server(&self) -> &Arc<Server> {
        match self {
            Self::Broker(broker) => &broker.server,
            Self::Controller(server, _) => server,
        }
    }
}

/// Spawns the task that accepts and serves the connections of `listener`, on the plane of `host`.
pub fn listen(
    host: &Host,
    role: ListenerRole,
    secure_listener: Arc<SecureListener>,
    listener: Box<dyn Listener>,
) -> Task {
    let serve = move |socket: Socket| {
        let delay = charge_connection_rate(role.server(), &secure_listener, socket.remote.ip());
        // If the rate is exceeded, the listener gets the reason and decides whether the connection is refused.
        let permit = secure_listener.acquire_permit(socket.remote, delay.clone().err())?;
        Some(authenticate_and_serve(role.clone(), secure_listener.clone(), socket, permit, delay.unwrap_or_default()))
    };
    let accepting_host = host.clone();
    host.spawn(async move { accepting_host.serve(listener, serve).await })
}

/// Charges a new connection to the node's and the listener's connection rates, and to the quota of its address. Returns how long the
/// client must be delayed, or the reason for refusing it.
fn charge_connection_rate(server: &Server, listener: &SecureListener, address: IpAddr) -> Result<Duration, String> {
    let quota = server.image().access.quotas.for_address(address);
    let address_meter = quota
        .map(|quota| server.quota_meters.get(QuotaKind::Connections, quota, server.config.quota_windows.single_window));
    let meters = Vec::from_iter(address_meter.into_iter().chain(listener.creation_rates()));
    let delay = meters.iter().map(|meter| meter.charge(1.0)).max().unwrap_or_default();
    if delay <= MAX_CONNECTION_DELAY {
        return Ok(delay);
    }
    for meter in meters {
        meter.refund(1.0);
    }
    Err("connections come faster than max.connection.creation.rate or its address's quota allows".to_owned())
}

/// Runs TLS and SASL on a new connection, then serves it. The connection is closed if its user is deleted.
async fn authenticate_and_serve(
    role: ListenerRole,
    secure_listener: Arc<SecureListener>,
    socket: Socket,
    mut permit: ConnectionPermit,
    delay: Duration,
) {
    let server = role.server();
    let software = OnceLock::new();
    let options = AcceptOptions {
        max_frame_bytes: server.config.connections.max_request_bytes,
        budget: Some(server.request_memory.clone()),
        first_frame_timeout: server.config.connections.max_idle,
        access: &|| server.image().access.clone(),
        respond_before_login: &|frame| Ok(api::respond_before_authentication(server, frame, &software)?),
    };
    let Some(connection) = secure_listener.accept(socket, &mut permit, options).await else { return };
    let software = software.into_inner();
    let Some(login) = connection.session.stored_login() else {
        return serve_authenticated(&role, &secure_listener, connection, permit, delay, software).await;
    };
    let remote = connection.remote;
    let user = &connection.session.caller().principal;
    let deleted =
        if connection.session.has_logged_in_with_token() { format!("the token of {user}") } else { user.to_string() };
    let mut users = server.users.subscribe();
    // The watch only wakes this task; the check reads the image. The watch lags the image for a moment, and may not yet
    // have a user who was only just created.
    let is_revoked = |_: &AccessMetadata| login.is_revoked(&server.image().access);
    tokio::select! {
        biased;
        () = users.wait_until(is_revoked) => {
            secure_listener.log_closed_connection(remote, format_args!("{deleted} has been deleted"));
        }
        () = serve_authenticated(&role, &secure_listener, connection, permit, delay, software) => {}
    }
}

/// Serves an authenticated connection, as a node's or as a client's. Only a client is subject to `delay`.
async fn serve_authenticated(
    role: &ListenerRole,
    secure_listener: &Arc<SecureListener>,
    mut connection: AuthenticatedConnection,
    mut permit: ConnectionPermit,
    delay: Duration,
    software_before_login: Option<ClientSoftware>,
) {
    let remote = connection.remote;
    if is_hello(&connection.first_frame) {
        // Nodes do not count against the limits on client connections.
        drop(permit);
        let Err(error) = match role {
            ListenerRole::Broker(broker) => Box::pin(serve_node(broker, secure_listener, connection)).await,
            ListenerRole::Controller(_, voter) => Box::pin(voter.serve_node(connection)).await,
        };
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
    let number = permit.number();
    match role {
        ListenerRole::Broker(broker) => {
            if let Some(hooks) = &broker.fault_hooks {
                hooks.admit_client().await;
                connection.frames = connection.frames.map_socket(|reader| hooks.wrap_client_reader(reader));
                connection.writer = hooks.wrap_client_writer(connection.writer);
            }
            let server = &broker.server;
            ClientConnection::run(server, Some(broker), secure_listener, number, connection, software_before_login)
                .await;
        }
        // The client is served on the data plane, so that no request of its can delay a heartbeat.
        ListenerRole::Controller(shared_server, _) => {
            let server = shared_server.clone();
            let listener = secure_listener.clone();
            let serve = async move {
                ClientConnection::run(&server, None, &listener, number, connection, software_before_login).await;
            };
            shared_server.host.spawn(serve).await;
        }
    }
}

/// Completes another node's handshake and serves the channel that it asks for. Only the inter-broker listener offers
/// any.
async fn serve_node(
    broker: &Broker,
    secure_listener: &SecureListener,
    connection: AuthenticatedConnection,
) -> Result<Infallible, PeerError> {
    let is_inter_broker = **secure_listener.name() == broker.config.listeners.inter_broker;
    let channels: &[Channel] = if is_inter_broker {
        &[Channel::Replication, Channel::Transactions, Channel::Shares, Channel::Inspection]
    } else {
        &[]
    };
    let acls = broker.replicas.image().access.acls.clone();
    let accepted = broker.server.peers.accept(connection, channels, &acls).await?;
    drop(acls);
    match accepted {
        (connection, Channel::Transactions) => broker.serve_transaction_requests(connection).await,
        (connection, Channel::Shares) => broker.shares.serve_peer_requests(connection).await,
        (connection, Channel::Inspection) => broker.inspector.serve_peer_requests(connection).await,
        (connection, _) => broker.replicas.serve_follower(connection).await,
    }
}
