//! The settings of TLS, SASL and ACLs.

use crate::SettingKind::{Bool, Int, List, ListOf, Long, OneOf, Password, Text};
use crate::{Setting, Support};

const MECHANISMS: &[&str] = &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];
const STORE_TYPES: &[&str] = &["PEM", "PKCS12", "JKS", "pem", "pkcs12", "jks"];
const AUTHORIZERS: &[&str] =
    &["org.apache.kafka.metadata.authorizer.StandardAuthorizer", "kafka.security.authorizer.AclAuthorizer"];

node_settings! {
    ACCESS_SETTINGS;
    /// Set this to org.apache.kafka.metadata.authorizer.StandardAuthorizer to enforce ACLs.
    AUTHORIZER: "authorizer.class.name", OneOf(AUTHORIZERS);
    /// The principals that bypass ACLs and may act as nodes, separated by semicolons.
    SUPER_USERS: "super.users", Text;
    /// Whether everyone may use a resource that no ACL covers.
    ALLOW_WITHOUT_ACL: "allow.everyone.if.no.acl.found", Bool, "false";
    /// The SASL mechanism by which this node logs in to a broker. If unset: the first that the listener enables.
    INTER_BROKER_MECHANISM: "sasl.mechanism.inter.broker.protocol", OneOf(MECHANISMS);
    /// The SASL mechanism by which this node logs in to a controller. If unset: the first that the listener enables.
    CONTROLLER_MECHANISM: "sasl.mechanism.controller.protocol", OneOf(MECHANISMS);
}

// These settings can also be set for one listener, with the prefix `listener.name.NAME.`.
node_settings! {
    CHANNEL_SETTINGS;
    /// How long a new connection may take for its TLS handshake and SASL login together.
    SETUP_TIMEOUT_MS: "socket.connection.setup.timeout.ms", Long(1), "10000";
    /// The file with the private key and its certificates.
    KEYSTORE_LOCATION: "ssl.keystore.location", Text;
    /// The format of the key store: PEM or PKCS12. If unset or JKS, the format is detected from the file's content.
    KEYSTORE_TYPE: "ssl.keystore.type", OneOf(STORE_TYPES);
    /// The password of a PKCS#12 key store.
    KEYSTORE_PASSWORD: "ssl.keystore.password", Password;
    /// The password of an encrypted key.
    KEY_PASSWORD: "ssl.key.password", Password;
    /// The private key as PEM text, in place of a file.
    KEYSTORE_KEY: "ssl.keystore.key", Password;
    /// The certificate chain for ssl.keystore.key, as PEM text.
    KEYSTORE_CHAIN: "ssl.keystore.certificate.chain", Password;
    /// The file with the trusted certificates. If unset, the system's certificates are used, but only to verify
    /// servers.
    TRUSTSTORE_LOCATION: "ssl.truststore.location", Text;
    /// The format of the trust store: PEM or PKCS12. If unset or JKS, the format is detected from the file's content.
    TRUSTSTORE_TYPE: "ssl.truststore.type", OneOf(STORE_TYPES);
    /// The password of a PKCS#12 trust store.
    TRUSTSTORE_PASSWORD: "ssl.truststore.password", Password;
    /// The trusted certificates as PEM text, in place of a file.
    TRUSTSTORE_CERTIFICATES: "ssl.truststore.certificates", Password;
    /// Whether clients must present a certificate, may present one, or are not asked for one. On a SASL_SSL listener
    /// this applies only if it is set with that listener's prefix.
    CLIENT_AUTH: "ssl.client.auth", OneOf(&["required", "requested", "none", "REQUIRED", "REQUESTED", "NONE"]), "none";
    /// The rules that map a certificate's subject to a user name.
    MAPPING_RULES: "ssl.principal.mapping.rules", Text, "DEFAULT";
    /// The enabled TLS versions. Versions before 1.2 are never offered.
    TLS_VERSIONS: "ssl.enabled.protocols", ListOf(&["TLSv1.3", "TLSv1.2", "TLSv1.1", "TLSv1"]), "TLSv1.2,TLSv1.3";
    /// The enabled cipher suites, by their standard names. If unset: all that use AES-GCM or ChaCha20 with forward
    /// secrecy.
    CIPHER_SUITES: "ssl.cipher.suites", List;
    /// With https, a server's certificate must name the host that was connected to. An empty value turns that check
    /// off.
    ENDPOINT_IDENTIFICATION: "ssl.endpoint.identification.algorithm", OneOf(&["https", "HTTPS", ""]), "https";
    /// The mechanisms that a SASL listener offers.
    ENABLED_MECHANISMS: "sasl.enabled.mechanisms", ListOf(MECHANISMS);
    /// A JAAS login module with its options: this node's own username and password, and for PLAIN a user_NAME option
    /// for each user.
    JAAS_CONFIG: "sasl.jaas.config", Password;
    /// How long a login lasts before the client must reauthenticate. With 0, it lasts as long as the connection.
    MAX_REAUTH_MS: "connections.max.reauth.ms", Long(0), "0";
    /// The maximum size of a request before the client has logged in. Kafka's default is 524288.
    SASL_MAX_BYTES: "sasl.server.max.receive.size", Int(1024), "65536";
    /// How long the response to a failed login is delayed.
    FAILED_LOGIN_DELAY_MS: "connection.failed.authentication.delay.ms", Int(0), "100";
    /// The location of the JSON Web Key Set with the keys that sign tokens, as a file:, http: or https: URL.
    JWKS_URL: "sasl.oauthbearer.jwks.endpoint.url", Text;
    /// How often the signing keys are fetched again. A token with an unknown key id causes an earlier fetch.
    JWKS_REFRESH_MS: "sasl.oauthbearer.jwks.endpoint.refresh.ms", Long(1), "3600000";
    /// The accepted audiences, of which a token must name one. OAUTHBEARER requires either this or
    /// sasl.oauthbearer.allow.unverified.audience.
    EXPECTED_AUDIENCE: "sasl.oauthbearer.expected.audience", List;
    /// Whether, with no expected audience, a token for any audience is accepted.
    ALLOW_UNVERIFIED_AUDIENCE: "sasl.oauthbearer.allow.unverified.audience", Bool, "false";
    /// The issuer that a token must name. OAUTHBEARER requires either this or sasl.oauthbearer.allow.unverified.issuer.
    EXPECTED_ISSUER: "sasl.oauthbearer.expected.issuer", Text;
    /// Whether, with no expected issuer, a token from any issuer is accepted.
    ALLOW_UNVERIFIED_ISSUER: "sasl.oauthbearer.allow.unverified.issuer", Bool, "false";
    /// The token claim that holds the user name.
    SUBJECT_CLAIM: "sasl.oauthbearer.sub.claim.name", Text, "sub";
    /// How far the issuer's clock may differ from this node's.
    CLOCK_SKEW_SECONDS: "sasl.oauthbearer.clock.skew.seconds", Int(0), "30";
    /// Where this node gets its own token: a file: URL of a file that holds one, or an OAuth endpoint that accepts
    /// client credentials.
    TOKEN_URL: "sasl.oauthbearer.token.endpoint.url", Text;
    /// The client id for the token endpoint. If unset: the login module's clientId.
    OAUTH_CLIENT_ID: "sasl.oauthbearer.client.credentials.client.id", Text;
    /// The client secret for the token endpoint. If unset: the login module's clientSecret.
    OAUTH_CLIENT_SECRET: "sasl.oauthbearer.client.credentials.client.secret", Password;
    /// The scope to request from the token endpoint. If unset: the login module's scope.
    OAUTH_SCOPE: "sasl.oauthbearer.scope", Text;
}
