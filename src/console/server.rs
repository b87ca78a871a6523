//! Opens the HTTP listener, accepts connections, and serves the requests on each.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Address, Host, Listener, Socket, Task};
use floodmark_inspection::Inspector;
use tokio::time::{sleep, timeout};

use crate::access_control::HttpAccessControl;
use crate::http_messages::HttpRequestReader;
use crate::routes::Routes;

/// At this limit a new connection closes the oldest one, so that idle sockets cannot lock out a probe.
const MAX_CONNECTIONS: usize = 128;
/// The timeout for each of the TLS handshake, the wait for the next request, and sending a response.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(500);

/// A running HTTP listener, which stops when this is dropped.
pub struct Console {
    pub url: String,
    /// A warning for the operator about how the console is exposed, if there is one.
    pub warning: Option<&'static str>,
    _task: Task,
}

impl Console {
    /// Starts the listener. Returns `None` if it is disabled, or if it was not configured explicitly and no port can be
    /// bound, as on a machine without loopback.
    pub async fn start(inspector: Arc<Inspector>) -> Result<Option<Self>, String> {
        let host = inspector.host.clone();
        let node = inspector.config();
        let Some(config) = &node.http else { return Ok(None) };
        let listener = match host.network.listen(&config.bind).await {
            Ok(listener) => listener,
            Err(cause) if config.is_explicit => {
                let is_taken = cause.kind() == std::io::ErrorKind::AddrInUse;
                let advice = if is_taken { "; is this node running already?" } else { "" };
                return Err(format!("http.listener cannot use {}: {cause}{advice}", config.bind));
            }
            // The default port may be taken, as by another node on this machine, so try any free port.
            Err(_) => match host.network.listen(&Address { port: 0, ..config.bind.clone() }).await {
                Ok(listener) => listener,
                Err(_) => return Ok(None),
            },
        };
        let advertised =
            node.listeners.broker.first().map(|first| first.advertised.host.clone()).filter(|name| !name.is_empty());
        let name = if config.bind.is_wildcard() {
            advertised.unwrap_or_else(|| host.host_name())
        } else {
            config.bind.host.clone()
        };
        let url = config.url(&Address::new(name, listener.port()));
        inspector.console_url.get_or_init(|| url.clone());
        let routes = Arc::new(Routes::new(HttpAccessControl::new(&host, config)?, inspector.clone()));
        Ok(Some(Self { url, warning: config.exposure_warning(), _task: spawn_server(&host, listener, routes) }))
    }
}

/// This is not `async`, so the server is compiled in this crate, and not again by the caller of [`Console::start`].
fn spawn_server(host: &Host, listener: Box<dyn Listener>, routes: Arc<Routes>) -> Task {
    host.spawn(accept_connections(listener, routes))
}

async fn accept_connections(mut listener: Box<dyn Listener>, routes: Arc<Routes>) {
    let mut connections = VecDeque::<Task>::new();
    loop {
        let socket = match listener.accept().await {
            Ok(socket) => socket,
            Err(error) => {
                tracing::debug!("cannot accept an HTTP connection: {error}");
                sleep(ACCEPT_ERROR_BACKOFF).await;
                continue;
            }
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            // Dropping the task closes its connection.
            connections.pop_front();
        }
        let remote = socket.remote;
        let connection_routes = routes.clone();
        connections.push_back(routes.inspector.host.spawn(async move {
            if let Err(error) = serve_connection(socket, &connection_routes).await {
                tracing::debug!("closed the HTTP connection from {remote}: {error}");
            }
        }));
        // Yield, so that a burst of new connections does not keep the accepted ones from running.
        tokio::task::yield_now().await;
    }
}

/// Serves the requests of one connection in order, until the client closes it or a timeout passes.
async fn serve_connection(socket: Socket, routes: &Routes) -> io::Result<()> {
    let (Socket { reader, mut writer, .. }, identity) =
        timeout(IO_TIMEOUT, routes.access_control.authenticator.accept(socket)).await??;
    let mut requests = HttpRequestReader::new(reader);
    loop {
        let (response, keep_alive, with_body) = match timeout(IO_TIMEOUT, requests.read_request()).await?? {
            Ok(request) => (routes.respond(&request, &identity).await, request.keep_alive, !request.is_head),
            Err(refusal) => (refusal, false, true),
        };
        let (payload, _permit) = response.encode(keep_alive, with_body);
        timeout(IO_TIMEOUT, writer.send(payload)).await??;
        if !keep_alive {
            return Ok(());
        }
    }
}
