//! A cluster with TLS, SASL and ACLs, together with the certificate authority and the OAuth token issuer that it
//! trusts.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Process, floodmark, wait_until};

/// The setting that turns on ACLs.
pub const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
pub const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

/// A self-signed certificate authority, which writes the certificates that it issues to a temporary directory.
pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub directory: TempDir,
}

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = subject(&format!("authority {}", unique()));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, directory: TempDir::new().unwrap() }
    }

    /// The path of the authority's own certificate, for use as a PEM truststore.
    pub fn truststore_path(&self) -> String {
        self.write_file("authority.pem", &self.issuer.pem())
    }

    /// Issues a certificate for `CN=name,O=tests` that is valid for `hosts`. Returns the path of a PEM file that holds
    /// the private key and the certificate.
    pub fn issue(&self, name: &str, hosts: &[&str]) -> String {
        let mut params = subject(name);
        let key = KeyPair::generate().unwrap();
        let hosts = Vec::from_iter(hosts.iter().map(|host| host.to_string()));
        params.subject_alt_names = CertificateParams::new(hosts).unwrap().subject_alt_names;
        self.write_file(
            &format!("{name}.pem"),
            &(key.serialize_pem() + &params.signed_by(&key, &self.issuer).unwrap().pem()),
        )
    }

    /// Writes a file in the authority's directory, and returns its path. The file is replaced atomically, so a node
    /// that reloads it never sees it half written.
    pub fn write_file(&self, name: &str, content: &str) -> String {
        let path = self.directory.path().join(name);
        let mut temporary = tempfile::NamedTempFile::new_in(&self.directory).unwrap();
        temporary.write_all(content.as_bytes()).unwrap();
        temporary.persist(&path).unwrap();
        path.display().to_string()
    }
}

fn subject(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "tests");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// A minimal OAuth server. It serves its JWKS at `/keys`, and at `/token` issues a token to any client whose secret is
/// `<client id>-password`.
#[derive(Clone)]
pub struct TokenIssuer {
    pub url: String,
    /// The current signing key, with its key id.
    key: Arc<Mutex<(u32, KeyPair)>>,
}

impl TokenIssuer {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let key = Arc::new(Mutex::new((0, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())));
        let issuer = Self { url: format!("http://{}", listener.local_addr().unwrap()), key };
        let server = issuer.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                // A client that hangs up must not stop the server for the others.
                let _ = server.serve_request(&socket);
            }
        });
        issuer
    }

    /// Replaces the signing key with a new one that has the next key id.
    pub fn rotate(&self) {
        let mut key = self.key.lock().unwrap();
        *key = (key.0 + 1, KeyPair::generate_for(key.1.algorithm()).unwrap());
    }

    /// The JWKS document, which holds only the current public key.
    pub fn keys(&self) -> String {
        let (id, key) = &*self.key.lock().unwrap();
        let [x, y] = [1, 33].map(|start| BASE64_URL_SAFE_NO_PAD.encode(&key.public_key_raw()[start..start + 32]));
        json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": id.to_string(), "x": x, "y": y }] }).to_string()
    }

    /// A signed token for `user` that is valid for an hour. `claim_overrides` is a JSON object whose fields replace or
    /// add claims.
    pub fn token(&self, user: &str, claim_overrides: Value) -> String {
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let (id, key) = &*self.key.lock().unwrap();
        let mut claims = json!({ "sub": user, "aud": "kafka", "iss": "tests", "iat": now, "exp": now + 3600 });
        claims.as_object_mut().unwrap().extend(claim_overrides.as_object().cloned().unwrap_or_default());
        let header = json!({ "typ": "JWT", "alg": "ES256", "kid": id.to_string() });
        let message = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let random = SystemRandom::new();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key.serialize_der(), &random).unwrap();
        let signature = key.sign(&random, message.as_bytes()).unwrap();
        format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    fn serve_request(&self, mut socket: &std::net::TcpStream) -> std::io::Result<()> {
        let mut reader = BufReader::new(socket);
        let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let header = |name: &str| head.iter().find(|line| line.to_lowercase().starts_with(name))?.rsplit(' ').next();
        reader.read_exact(&mut vec![0; header("content-length:").map_or(0, |size| size.parse().unwrap())])?;
        let client =
            String::from_utf8(BASE64_STANDARD.decode(header("authorization:").unwrap_or("")).unwrap()).unwrap();
        let (status, body) = match client.split_once(':') {
            _ if head.first().is_some_and(|line| line.starts_with("GET /keys")) => (200, self.keys()),
            Some((id, secret)) if secret == format!("{id}-password") => {
                (200, json!({ "access_token": self.token(id, json!({})), "expires_in": 3600 }).to_string())
            }
            _ => (401, String::new()),
        };
        let head = format!("Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close", body.len());
        write!(socket, "HTTP/1.1 {status} -\r\n{head}\r\n\r\n{body}")
    }
}

/// A cluster whose client and controller listeners use the same security protocol, and which enforces ACLs. The nodes
/// log in as `admin`, who is the only super user.
pub struct SecuredCluster {
    pub cluster: Cluster,
    pub authority: CertificateAuthority,
    pub issuer: TokenIssuer,
    protocol: &'static str,
}

impl SecuredCluster {
    /// Starts the cluster, and makes its commands run as `admin`. If `protocol` uses SASL, the user `alice` can log in
    /// by every mechanism. Each user's password is `<name>-password`.
    pub fn start(nodes: u16, protocol: &'static str, overrides: &[&str]) -> Self {
        let authority = CertificateAuthority::new();
        let issuer = TokenIssuer::start();
        let mut settings = format!(
            "listener.security.protocol.map=PLAINTEXT:{protocol},CONTROLLER:{protocol}\n{AUTHORIZER}\nsuper.users=User:admin
             offsets.topic.num.partitions=1"
        );
        if protocol.ends_with("SSL") {
            let key = authority.issue("admin", &["127.0.0.1"]);
            let trust = authority.truststore_path();
            settings += &format!("\nssl.keystore.location={key}\nssl.truststore.location={trust}");
        }
        settings += &match protocol {
            "SSL" => "\nssl.client.auth=required\nssl.principal.mapping.rules=RULE:^CN=(.*),O=tests$/$1/L".to_owned(),
            _ => format!(
                "\nsasl.enabled.mechanisms={}\nsasl.mechanism.inter.broker.protocol=SCRAM-SHA-512\nsasl.jaas.config={}
                 sasl.oauthbearer.jwks.endpoint.url={}/keys
                 sasl.oauthbearer.expected.audience=kafka\nsasl.oauthbearer.expected.issuer=tests",
                MECHANISMS.join(","),
                login_module("PLAIN", "admin", "admin-password").replace(';', " user_alice=alice-password;"),
                issuer.url
            ),
        };
        let settings = Vec::from_iter(settings.lines().map(str::trim).chain(overrides.iter().copied()));
        let mut secured = Self { cluster: Cluster::start(nodes, &settings), authority, issuer, protocol };
        secured.cluster.command_config =
            Some(secured.cluster.write_file("admin.properties", &secured.client_properties("admin", "PLAIN")));
        if protocol != "SSL" {
            secured.cluster.command("users set alice", "alice-password\n").output();
            secured.wait_until_all_brokers_list("users", "alice", 2);
        }
        secured
    }

    /// Waits until `text` occurs exactly `count` times in the output of `floodmark <command> list` on every broker.
    pub fn wait_until_all_brokers_list(&self, command: &str, text: &str, count: usize) {
        for server in self.cluster.bootstrap().split(',') {
            let list = || self.cluster.command_at(server, &format!("{command} list"), "").output();
            wait_until("the change is known", || list().matches(text).count() == count);
        }
    }

    /// The client properties that log in as `user`. If the cluster's protocol is `SSL`, they use a client certificate,
    /// and `mechanism` is ignored.
    pub fn client_properties(&self, user: &str, mechanism: &str) -> String {
        let mut lines = format!("security.protocol={}\n", self.protocol);
        if self.protocol.ends_with("SSL") {
            lines +=
                &format!("ssl.truststore.type=PEM\nssl.truststore.location={}\n", self.authority.truststore_path());
        }
        if self.protocol == "SSL" {
            return lines
                + &format!("ssl.keystore.type=PEM\nssl.keystore.location={}\n", self.issue_client_certificate(user));
        }
        if mechanism == "OAUTHBEARER" {
            lines += &format!("sasl.oauthbearer.token.endpoint.url={}/token\n", self.issuer.url);
        }
        let module = login_module(mechanism, user, &format!("{user}-password"));
        lines + &format!("sasl.mechanism={mechanism}\nsasl.jaas.config={module}\n")
    }

    /// Issues a client certificate for `user`, and returns its path. The name in it is upper case, so that the
    /// cluster's principal mapping rule has something to do.
    pub fn issue_client_certificate(&self, user: &str) -> String {
        self.authority.issue(&user.to_uppercase(), &[])
    }

    /// Starts a `floodmark` command with these client properties.
    pub fn command_with(&self, properties: &str, arguments: &str) -> Process {
        let file = self.authority.write_file(&format!("{}.properties", unique()), properties);
        let flags = ["--bootstrap-server", &self.cluster.bootstrap(), "--command-config", &file];
        Process::start(floodmark().args(arguments.split(' ')).args(flags))
    }

    /// Starts a `floodmark` command as `user`.
    pub fn as_user(&self, user: &str, arguments: &str) -> Process {
        self.command_with(&self.client_properties(user, "PLAIN"), arguments)
    }
}

/// A value for `sasl.jaas.config`.
fn login_module(mechanism: &str, user: &str, password: &str) -> String {
    let (class, user_option, password_option) = match mechanism {
        "PLAIN" => ("plain.PlainLoginModule", "username", "password"),
        "OAUTHBEARER" => ("oauthbearer.OAuthBearerLoginModule", "clientId", "clientSecret"),
        _ => ("scram.ScramLoginModule", "username", "password"),
    };
    format!(
        "org.apache.kafka.common.security.{class} required {user_option}=\"{user}\" {password_option}=\"{password}\";"
    )
}

/// A number that no other call in this process returns.
fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
