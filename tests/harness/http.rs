//! An HTTP client for a node's console, probes and metrics.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex_lite::Regex;
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::harness::{WAIT_TIMEOUT, eventually, wait_until};

/// The base URL of one node's HTTP listener, with the TLS settings and the headers to use for every request.
#[derive(Clone)]
pub struct Http {
    url: String,
    tls: TlsConfig,
    headers: Vec<(&'static str, String)>,
}

impl Http {
    pub fn new(url: String) -> Self {
        Self { url, tls: TlsConfig::default(), headers: Vec::new() }
    }

    /// Uses TLS. `trust` is the path of a CA certificate, and `key` the path of the client's private key and
    /// certificate. Both files are PEM.
    pub fn with_tls(self, trust: &str, key: Option<&str>) -> Self {
        let read = |path| std::fs::read(path).unwrap();
        let certificate = |path| Certificate::from_pem(&read(path)).unwrap();
        let client_certificate =
            key.map(|key| ClientCert::new_with_certs(&[certificate(key)], PrivateKey::from_pem(&read(key)).unwrap()));
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[certificate(trust)]))
            .client_cert(client_certificate);
        #[allow(deprecated, reason = "the nodes use the same provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Self { tls: tls.unversioned_rustls_crypto_provider(provider).build(), ..self }
    }

    pub fn with_header(&self, header: &'static str, value: &str) -> Self {
        Self { headers: [&self.headers[..], &[(header, value.to_owned())]].concat(), ..self.clone() }
    }

    /// Returns a client that logs in with HTTP Basic authentication.
    pub fn as_user(&self, name: &str, password: &str) -> Self {
        self.with_header("Authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))))
    }

    /// Returns the status and the body. If no response arrives, the status is 0 and the body describes the error.
    pub fn get(&self, path: &str) -> (u16, String) {
        let config = Agent::config_builder().tls_config(self.tls.clone()).proxy(None).http_status_as_error(false);
        let mut request =
            Agent::from(config.timeout_global(Some(WAIT_TIMEOUT)).build()).get(format!("{}{path}", self.url));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        match request.call() {
            Ok(response) => (response.status().as_u16(), response.into_body().read_to_string().unwrap()),
            Err(error) => (0, error.to_string()),
        }
    }

    pub fn status(&self, path: &str) -> u16 {
        self.get(path).0
    }

    pub fn wait_for_status(&self, path: &str, status: u16) {
        wait_until(&format!("{path} has status {status}"), || self.status(path) == status);
    }

    /// The text of a page, with each run of HTML tags and whitespace replaced by one space.
    pub fn page_text(&self, path: &str) -> String {
        Regex::new(r"(<[^>]*>|\s)+").unwrap().replace_all(&self.get(path).1, " ").into_owned()
    }

    /// Waits until the page contains `text`, and returns the page's whole text.
    pub fn wait_for_text(&self, path: &str, text: &str) -> String {
        eventually(&format!("{path} shows {text:?}"), || Some(self.page_text(path)).filter(|page| page.contains(text)))
    }

    /// Scrapes the value of one series. `series` is the metric's name without the `floodmark_` prefix, followed by its
    /// labels.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("floodmark_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    pub fn wait_for_metric(&self, series: &str, value: f64) {
        wait_until(&format!("{series} is {value}"), || self.metric(series) == Some(value));
    }
}
