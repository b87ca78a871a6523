//! Opens a node's HTTP listener.

use std::sync::Arc;

use floodmark_config::{HttpConfig, NodeConfig};
use floodmark_host::{Address, Task};
use floodmark_inspection::Inspector;
use floodmark_security::HttpAuthenticator;

use crate::access_control::HttpAccessControl;
use crate::http::HttpServer;
use crate::routes;

/// A running HTTP listener, which stops when this is dropped.
pub struct Console {
    pub url: String,
    /// A warning for the operator about how the console is exposed, if there is one.
    pub warning: Option<&'static str>,
    _tasks: [Task; 2],
}

impl Console {
    /// Starts the listener. Returns `None` if it is disabled, or if it was not configured explicitly and no port can be
    /// bound, as on a machine without loopback.
    pub async fn start(inspector: Arc<Inspector>) -> Result<Option<Self>, String> {
        let host = inspector.host.clone();
        let node = inspector.watch_live_config().borrow().clone();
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
        let follow_settings =
            follow_credentials(inspector.clone(), access_control.authenticator.clone(), config.clone());
        let authenticator = Some(access_control.authenticator.clone());
        let server = HttpServer { router: routes::router(access_control, inspector.clone()), authenticator };
        Ok(Some(Self {
            url,
            warning: config.exposure_warning(),
            _tasks: [server.spawn(&host, listener), host.spawn(follow_settings)],
        }))
    }
}

/// Keeps the listener's certificates and users the same as those of the Kafka listener that they come from.
async fn follow_credentials(
    inspector: Arc<Inspector>,
    authenticator: Arc<HttpAuthenticator>,
    HttpConfig { listener_name: source, security: mut applied, .. }: HttpConfig,
) {
    let mut configs = inspector.watch_live_config();
    loop {
        // If that listener is removed, the last credentials stay. Those of another could let more callers in.
        let find_changed = |config: &Arc<NodeConfig>| {
            let endpoint = config.listeners.all().find(|endpoint| endpoint.name == source)?;
            (endpoint.security != applied).then(|| endpoint.security.clone())
        };
        applied = configs.wait_for(find_changed).await;
        let host = inspector.host.clone();
        let authenticator = authenticator.clone();
        let security = applied.clone();
        if let Err(problem) = inspector.host.blocking(move || authenticator.reopen(&host, &security)).await {
            tracing::error!("http.listener keeps its former credentials: {problem}");
        }
    }
}
