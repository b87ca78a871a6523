//! Opens a node's HTTP listener.

use std::sync::Arc;

use floodmark_host::{Address, Task};
use floodmark_inspection::Inspector;

use crate::access_control::HttpAccessControl;
use crate::http::HttpServer;
use crate::routes;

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
        let access_control = HttpAccessControl::new(&host, config)?;
        let authenticator = Some(access_control.authenticator.clone());
        let server = HttpServer { router: routes::router(access_control, inspector.clone()), authenticator };
        Ok(Some(Self { url, warning: config.exposure_warning(), _task: server.spawn(&host, listener) }))
    }
}
