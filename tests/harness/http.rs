//! A node's HTTP listener, as a browser or a scraper meets it.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex_lite::Regex;
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::harness::{PATIENCE, eventually};

#[derive(Clone)]
pub struct Http {
    url: String,
    tls: TlsConfig,
    headers: Vec<(&'static str, String)>,
}

impl Http {
    pub fn to(url: String) -> Self {
        Self { url, tls: TlsConfig::default(), headers: Vec::new() }
    }

    /// The paths are of PEM files: an authority's certificate, and the caller's key with its own.
    pub fn with_tls(self, trust: &str, key: Option<&str>) -> Self {
        let read = |path| std::fs::read(path).unwrap();
        let certificate = |path| Certificate::from_pem(&read(path)).unwrap();
        let own =
            key.map(|key| ClientCert::new_with_certs(&[certificate(key)], PrivateKey::from_pem(&read(key)).unwrap()));
        let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&[certificate(trust)])).client_cert(own);
        #[allow(deprecated, reason = "it is the one that nodes use")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Self { tls: tls.unversioned_rustls_crypto_provider(provider).build(), ..self }
    }

    pub fn with(&self, header: &'static str, value: &str) -> Self {
        Self { headers: [&self.headers[..], &[(header, value.to_owned())]].concat(), ..self.clone() }
    }

    pub fn as_user(&self, name: &str, password: &str) -> Self {
        self.with("Authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))))
    }

    /// The status and the body, or status 0 and why there is no answer.
    pub fn get(&self, path: &str) -> (u16, String) {
        let config = Agent::config_builder().tls_config(self.tls.clone()).proxy(None).http_status_as_error(false);
        let request = Agent::from(config.timeout_global(Some(PATIENCE)).build()).get(format!("{}{path}", self.url));
        match self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value)).call() {
            Ok(response) => (response.status().as_u16(), response.into_body().read_to_string().unwrap()),
            Err(error) => (0, error.to_string()),
        }
    }

    pub fn status(&self, path: &str) -> u16 {
        self.get(path).0
    }

    pub fn until_status(&self, path: &str, status: u16) {
        eventually(&format!("{path} has status {status}"), || (self.status(path) == status).then_some(()));
    }

    /// A page's words, with one space in place of any markup.
    pub fn words(&self, path: &str) -> String {
        Regex::new(r"(<[^>]*>|\s)+").unwrap().replace_all(&self.get(path).1, " ").into_owned()
    }

    /// Returns all of its words.
    pub fn until_it_shows(&self, path: &str, words: &str) -> String {
        eventually(&format!("{path} shows {words:?}"), || Some(self.words(path)).filter(|all| all.contains(words)))
    }

    /// `series` is a name after `floodmark_`, with its labels.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("floodmark_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    pub fn until_metric(&self, series: &str, value: f64) {
        eventually(&format!("{series} is {value}"), || (self.metric(series) == Some(value)).then_some(()));
    }
}
