//! The settings of TLS, SASL and ACLs.

use crate::SettingKind::{Bool, Int, List, ListOf, Long, OneOf, Password, Text};
use crate::{Setting, Support};

const MECHANISMS: &[&str] = &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];
const STORE_TYPES: &[&str] = &["PEM", "PKCS12", "JKS", "pem", "pkcs12", "jks"];
const AUTHORIZERS: &[&str] =
    &["org.apache.kafka.metadata.authorizer.StandardAuthorizer", "kafka.security.authorizer.AclAuthorizer"];

node_settings! {
    ACCESS_SETTINGS;
    /// With org.apache.kafka.metadata.authorizer.StandardAuthorizer, ACLs are enforced.
    AUTHORIZER: "authorizer.class.name", OneOf(AUTHORIZERS);
    /// The principals that may do anything, and act as nodes, separated by semicolons.
    SUPER_USERS: "super.users", Text;
    /// Whether a resource that no ACL names is open to all.
    ALLOW_WITHOUT_ACL: "allow.everyone.if.no.acl.found", Bool, "false";
    /// The mechanism by which this node logs in to a broker. If unset: the first that the listener enables.
    INTER_BROKER_MECHANISM: "sasl.mechanism.inter.broker.protocol", OneOf(MECHANISMS);
    /// The same for logging in to a controller.
    CONTROLLER_MECHANISM: "sasl.mechanism.controller.protocol", OneOf(MECHANISMS);
}

node_settings! {
    CHANNEL_SETTINGS;
    /// How long TLS and SASL together may take.
    SETUP_TIMEOUT_MS: "socket.connection.setup.timeout.ms", Long(1), "10000";
    /// The file with the private key and its certificates.
    KEYSTORE_LOCATION: "ssl.keystore.location", Text;
    /// PEM or PKCS12. If unset or JKS, the file's content decides.
    KEYSTORE_TYPE: "ssl.keystore.type", OneOf(STORE_TYPES);
    /// The password of a PKCS#12 key store.
    KEYSTORE_PASSWORD: "ssl.keystore.password", Password;
    /// The password of an encrypted key.
    KEY_PASSWORD: "ssl.key.password", Password;
    /// The private key as PEM text, in place of a file.
    KEYSTORE_KEY: "ssl.keystore.key", Password;
    /// The certificates of that key as PEM text.
    KEYSTORE_CHAIN: "ssl.keystore.certificate.chain", Password;
    /// The file with the certificates that are trusted. If unset: the system's, and then only for servers.
    TRUSTSTORE_LOCATION: "ssl.truststore.location", Text;
    /// PEM or PKCS12. If unset or JKS, the file's content decides.
    TRUSTSTORE_TYPE: "ssl.truststore.type", OneOf(STORE_TYPES);
    /// The password of a PKCS#12 trust store.
    TRUSTSTORE_PASSWORD: "ssl.truststore.password", Password;
    /// The trusted certificates as PEM text, in place of a file.
    TRUSTSTORE_CERTIFICATES: "ssl.truststore.certificates", Password;
    /// Whether clients must, may or cannot show a certificate. For SASL_SSL it counts only with a listener's prefix.
    CLIENT_AUTH: "ssl.client.auth", OneOf(&["required", "requested", "none", "REQUIRED", "REQUESTED", "NONE"]), "none";
    /// How a certificate's subject becomes a user's name.
    MAPPING_RULES: "ssl.principal.mapping.rules", Text, "DEFAULT";
    /// The versions of TLS. Those before 1.2 are never offered.
    TLS_VERSIONS: "ssl.enabled.protocols", ListOf(&["TLSv1.3", "TLSv1.2", "TLSv1.1", "TLSv1"]), "TLSv1.2,TLSv1.3";
    /// The cipher suites, by their standard names. If unset: all with AES-GCM or ChaCha20 and forward secrecy.
    CIPHER_SUITES: "ssl.cipher.suites", List;
    /// With https a server's certificate must name its host, and if empty it need not.
    ENDPOINT_IDENTIFICATION: "ssl.endpoint.identification.algorithm", OneOf(&["https", "HTTPS", ""]), "https";
    /// The mechanisms that a SASL listener offers.
    ENABLED_MECHANISMS: "sasl.enabled.mechanisms", ListOf(MECHANISMS);
    /// A login module with its options: this node's username and password, and for PLAIN each user_NAME.
    JAAS_CONFIG: "sasl.jaas.config", Password;
    /// How long a login lasts before it must be repeated. With 0 it lasts as long as the connection.
    MAX_REAUTH_MS: "connections.max.reauth.ms", Long(0), "0";
    /// The largest request before a client has logged in. Kafka's default is 524288.
    SASL_MAX_BYTES: "sasl.server.max.receive.size", Int(1024), "65536";
    /// How long the answer to a failed login is held back.
    FAILED_LOGIN_DELAY_MS: "connection.failed.authentication.delay.ms", Int(0), "100";
    /// The keys that sign tokens, as a file:, http: or https: URL.
    JWKS_URL: "sasl.oauthbearer.jwks.endpoint.url", Text;
    /// How often those keys are fetched anew. A token with an unknown key has them fetched sooner.
    JWKS_REFRESH_MS: "sasl.oauthbearer.jwks.endpoint.refresh.ms", Long(1), "3600000";
    /// The audiences of which a token must name one. OAUTHBEARER needs this or the next.
    EXPECTED_AUDIENCE: "sasl.oauthbearer.expected.audience", List;
    /// Whether, with no expected audience, a token for any audience is accepted.
    ALLOW_UNVERIFIED_AUDIENCE: "sasl.oauthbearer.allow.unverified.audience", Bool, "false";
    /// The issuer that a token must name. OAUTHBEARER needs this or the next.
    EXPECTED_ISSUER: "sasl.oauthbearer.expected.issuer", Text;
    /// Whether, with no expected issuer, a token from any issuer is accepted.
    ALLOW_UNVERIFIED_ISSUER: "sasl.oauthbearer.allow.unverified.issuer", Bool, "false";
    /// The claim that holds the user's name.
    SUBJECT_CLAIM: "sasl.oauthbearer.sub.claim.name", Text, "sub";
    /// How far the issuer's clock may differ from this node's.
    CLOCK_SKEW_SECONDS: "sasl.oauthbearer.clock.skew.seconds", Int(0), "30";
    /// Where this node gets a token of its own: a file: that holds one, or an endpoint for client credentials.
    TOKEN_URL: "sasl.oauthbearer.token.endpoint.url", Text;
    /// The client id for that endpoint. If unset: the login module's clientId.
    OAUTH_CLIENT_ID: "sasl.oauthbearer.client.credentials.client.id", Text;
    /// The client secret for that endpoint. If unset: the login module's clientSecret.
    OAUTH_CLIENT_SECRET: "sasl.oauthbearer.client.credentials.client.secret", Password;
    /// The scope to ask that endpoint for. If unset: the login module's scope.
    OAUTH_SCOPE: "sasl.oauthbearer.scope", Text;
}
