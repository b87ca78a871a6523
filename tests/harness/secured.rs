//! Certificates, tokens, and a cluster that asks for them.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Process, eventually, floodmark};

pub const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
pub const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub directory: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = subject(&format!("authority {}", unique()));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, directory: TempDir::new().unwrap() }
    }

    /// The path of its own certificate.
    pub fn trust(&self) -> String {
        self.file("authority.pem", &self.issuer.pem())
    }

    /// The path of a key with a certificate for `CN=name,O=tests` on these hosts.
    pub fn issue(&self, name: &str, hosts: &[&str]) -> String {
        let (mut params, key) = (subject(name), KeyPair::generate().unwrap());
        let hosts = Vec::from_iter(hosts.iter().map(|host| host.to_string()));
        params.subject_alt_names = CertificateParams::new(hosts).unwrap().subject_alt_names;
        self.file(&format!("{name}.pem"), &(key.serialize_pem() + &params.signed_by(&key, &self.issuer).unwrap().pem()))
    }

    /// It is never seen half written.
    pub fn file(&self, name: &str, content: &str) -> String {
        let (path, mut draft) =
            (self.directory.path().join(name), tempfile::NamedTempFile::new_in(&self.directory).unwrap());
        draft.write_all(content.as_bytes()).unwrap();
        draft.persist(&path).unwrap();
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

/// A server with its keys at `/keys`, and at `/token` a token for each client whose secret is `ID-password`.
#[derive(Clone)]
pub struct TokenIssuer {
    pub url: String,
    /// With its id.
    key: Arc<Mutex<(u32, KeyPair)>>,
}

impl TokenIssuer {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let key = Arc::new(Mutex::new((0, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())));
        let issuer = Self { url: format!("http://{}", listener.local_addr().unwrap()), key };
        let server = issuer.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|socket| drop(server.answer(&socket))));
        issuer
    }

    pub fn rotate(&self) {
        let mut key = self.key.lock().unwrap();
        *key = (key.0 + 1, KeyPair::generate_for(key.1.algorithm()).unwrap());
    }

    pub fn keys(&self) -> String {
        let (id, key) = &*self.key.lock().unwrap();
        let [x, y] = [1, 33].map(|start| BASE64_URL_SAFE_NO_PAD.encode(&key.public_key_raw()[start..start + 32]));
        json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": id.to_string(), "x": x, "y": y }] }).to_string()
    }

    /// `changes` replace claims.
    pub fn token(&self, user: &str, changes: Value) -> String {
        let (now, (id, key)) = (jsonwebtoken::get_current_timestamp(), &*self.key.lock().unwrap());
        let mut claims = json!({ "sub": user, "aud": "kafka", "iss": "tests", "iat": now, "exp": now + 3600 });
        claims.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
        let header = Header { kid: Some(id.to_string()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims, &EncodingKey::from_ec_der(&key.serialize_der())).unwrap()
    }

    fn answer(&self, mut socket: &std::net::TcpStream) -> std::io::Result<()> {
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

/// Both listeners have one protocol, ACLs are enforced, and `admin` is the nodes' user and the only super user.
pub struct Secured {
    pub cluster: Cluster,
    pub authority: Authority,
    pub issuer: TokenIssuer,
    protocol: &'static str,
}

impl Secured {
    /// With SASL, `alice` can log in by every mechanism. Each password is `NAME-password`.
    pub fn start(nodes: u16, protocol: &'static str, overrides: &[&str]) -> Self {
        let (authority, issuer) = (Authority::new(), TokenIssuer::start());
        let mut settings = format!(
            "listener.security.protocol.map=PLAINTEXT:{protocol},CONTROLLER:{protocol}\n{AUTHORIZER}\nsuper.users=User:admin
             offsets.topic.num.partitions=1"
        );
        if protocol.ends_with("SSL") {
            let (key, trust) = (authority.issue("admin", &["127.0.0.1"]), authority.trust());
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
            Some(secured.cluster.file("admin.properties", &secured.client("admin", "PLAIN")));
        if protocol != "SSL" {
            secured.cluster.command("users set alice", "alice-password\n").output();
            secured.until_all_list("users", "alice", 2);
        }
        secured
    }

    /// Waits until `text` is that often in what each broker lists.
    pub fn until_all_list(&self, command: &str, text: &str, count: usize) {
        for server in self.cluster.bootstrap().split(',') {
            let list = || self.cluster.command_at(server, &format!("{command} list"), "").output();
            eventually("the change is known", || (list().matches(text).count() == count).then_some(()));
        }
    }

    /// A client's properties. Without SASL it has a certificate instead, at `key_of`.
    pub fn client(&self, user: &str, mechanism: &str) -> String {
        let mut lines = format!("security.protocol={}\n", self.protocol);
        if self.protocol.ends_with("SSL") {
            lines += &format!("ssl.truststore.type=PEM\nssl.truststore.location={}\n", self.authority.trust());
        }
        if self.protocol == "SSL" {
            return lines + &format!("ssl.keystore.type=PEM\nssl.keystore.location={}\n", self.key_of(user));
        }
        if mechanism == "OAUTHBEARER" {
            lines += &format!("sasl.oauthbearer.token.endpoint.url={}/token\n", self.issuer.url);
        }
        let module = login_module(mechanism, user, &format!("{user}-password"));
        lines + &format!("sasl.mechanism={mechanism}\nsasl.jaas.config={module}\n")
    }

    pub fn key_of(&self, user: &str) -> String {
        self.authority.issue(&user.to_uppercase(), &[])
    }

    /// Starts a `floodmark` command with these properties.
    pub fn with(&self, properties: &str, words: &str) -> Process {
        let file = self.authority.file(&format!("{}.properties", unique()), properties);
        let flags = ["--bootstrap-server", &self.cluster.bootstrap(), "--command-config", &file];
        Process::start(floodmark().args(words.split(' ')).args(flags))
    }

    pub fn as_user(&self, user: &str, words: &str) -> Process {
        self.with(&self.client(user, "PLAIN"), words)
    }
}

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

fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
