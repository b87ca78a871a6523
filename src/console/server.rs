//! The listener and its connections.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Address, Listener, Socket, Task};
use floodmark_inspection::Inspector;
use tokio::time::{sleep, timeout};

use crate::access_control::HttpAccessControl;
use crate::http_messages::HttpRequestReader;
use crate::routes::Routes;

/// One more closes the oldest, so that sockets which are opened and left keep no probe out.
const MAX_CONNECTIONS: usize = 128;
/// For a handshake, for the next request, and for a response to be taken.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(500);

/// It serves until this is dropped.
pub struct Console {
    pub url: String,
    /// What an operator should know of how it is reached.
    pub warning: Option<&'static str>,
    _task: Task,
}

impl Console {
    /// `None` if there is to be none, or if none was asked for and the machine has no loopback.
    pub async fn start(inspector: Arc<Inspector>) -> Result<Option<Self>, String> {
        let (host, node) = (inspector.host.clone(), inspector.config());
        let Some(config) = &node.http else { return Ok(None) };
        let listener = match host.network.listen(&config.bind).await {
            Ok(listener) => listener,
            Err(cause) if config.is_explicit => {
                return Err(format!("http.listener cannot use {}: {cause}", config.bind));
            }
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
        Ok(Some(Self {
            url,
            warning: config.exposure_warning(),
            _task: host.spawn(accept_connections(listener, routes)),
        }))
    }
}

async fn accept_connections(mut listener: Box<dyn Listener>, routes: Arc<Routes>) {
    let mut connections = VecDeque::<Task>::new();
    loop {
        let Ok(socket) = listener.accept().await else {
            sleep(ACCEPT_ERROR_BACKOFF).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front();
        }
        let (remote, shared) = (socket.remote, routes.clone());
        connections.push_back(routes.inspector.host.spawn(async move {
            if let Err(error) = serve_connection(socket, &shared).await {
                tracing::debug!("closed the HTTP connection from {remote}: {error}");
            }
        }));
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(socket: Socket, routes: &Routes) -> io::Result<()> {
    let (Socket { reader, mut writer, .. }, visitor) =
        timeout(IO_TIMEOUT, routes.access_control.authenticator.accept(socket)).await??;
    let mut requests = HttpRequestReader::new(reader);
    loop {
        let (response, goes_on, with_body) = match timeout(IO_TIMEOUT, requests.read_request()).await?? {
            Ok(request) => (routes.respond(&request, &visitor).await, request.keep_alive, !request.is_head),
            Err(refusal) => (refusal, false, true),
        };
        let (payload, _turn) = response.encode(goes_on, with_body);
        timeout(IO_TIMEOUT, writer.send(payload)).await??;
        if !goes_on {
            return Ok(());
        }
    }
}
