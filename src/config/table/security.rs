//! The settings of TLS, SASL and ACLs.

use crate::SettingKind::{Bool, Class, Int, List, ListOf, Long, OneOf, Password, Text};
use crate::{Setting, Support};

const MECHANISMS: &[&str] = &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "GSSAPI"];
const CERTIFICATE_ALGORITHMS: &[&str] = &["PKIX", "SunPKIX", "SunX509", "NewSunX509", "X509", "X.509"];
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
    /// A JAAS file with a KafkaServer section, for the listeners that have no sasl.jaas.config with their prefix. The
    /// option of this name in KAFKA_OPTS sets it too.
    JAAS_FILE: "java.security.auth.login.config", Text;
    /// The krb5.conf that Kerberos uses. The option of this name in KAFKA_OPTS sets it too. If unset: the system's.
    KERBEROS_CONFIG_FILE: "java.security.krb5.conf", Text;
    /// The key from which the secrets of delegation tokens are derived. Every node needs the same one. If unset, there
    /// are no delegation tokens.
    TOKEN_SECRET_KEY: "delegation.token.secret.key", Password;
    /// How long a delegation token is valid after it was created or renewed.
    TOKEN_EXPIRY_MS: "delegation.token.expiry.time.ms", Long(1), "86400000";
    /// How long after its creation a delegation token can be renewed.
    TOKEN_MAX_LIFETIME_MS: "delegation.token.max.lifetime.ms", Long(1), "604800000";
    /// How often expired delegation tokens are deleted.
    TOKEN_CHECK_INTERVAL_MS: "delegation.token.expiry.check.interval.ms", Long(1), "3600000";
}

// These settings can also be set for one listener, with the prefix `listener.name.NAME.`.
node_settings! {
    CHANNEL_SETTINGS;
    /// How long a new connection may take for its TLS handshake and SASL login together.
    SETUP_TIMEOUT_MS: "socket.connection.setup.timeout.ms", Long(1), "10000";
    /// The file with the private key and its certificates.
    KEYSTORE_LOCATION: "ssl.keystore.location", Text;
    /// The format of the key store. If unset or JKS, the format is detected from the file's content.
    KEYSTORE_TYPE: "ssl.keystore.type", OneOf(STORE_TYPES);
    /// The password of a JKS or PKCS#12 key store.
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
    /// The format of the trust store. If unset or JKS, the format is detected from the file's content.
    TRUSTSTORE_TYPE: "ssl.truststore.type", OneOf(STORE_TYPES);
    /// The password of a JKS or PKCS#12 trust store.
    TRUSTSTORE_PASSWORD: "ssl.truststore.password", Password;
    /// The trusted certificates as PEM text, in place of a file.
    TRUSTSTORE_CERTIFICATES: "ssl.truststore.certificates", Password;
    /// Whether clients must present a certificate, may present one, or are not asked for one. On a SASL_SSL listener
    /// this applies only if it is set with that listener's prefix.
    CLIENT_AUTH: "ssl.client.auth", OneOf(&["required", "requested", "none", "REQUIRED", "REQUESTED", "NONE"]), "none";
    /// The rules that map a certificate's subject to a user name.
    MAPPING_RULES: "ssl.principal.mapping.rules", Text, "DEFAULT";
    /// The enabled TLS versions. Versions before 1.2 are never offered.
    TLS_VERSIONS: "ssl.enabled.protocols", ListOf(&["TLSv1.3", "TLSv1.2", "TLSv1.1", "TLSv1", "SSLv3", "SSLv2Hello"]), "TLSv1.2,TLSv1.3";
    /// The enabled cipher suites, by their standard names. If unset: all that use AES-GCM or ChaCha20 with forward
    /// secrecy.
    CIPHER_SUITES: "ssl.cipher.suites", List;
    /// With https, a server's certificate must name the host that was connected to. An empty value turns that check
    /// off.
    ENDPOINT_IDENTIFICATION: "ssl.endpoint.identification.algorithm", OneOf(&["https", "HTTPS", ""]), "https";
    /// How a key is chosen from the key store. Floodmark uses the first, whichever of Java's algorithms is named.
    KEY_MANAGER: "ssl.keymanager.algorithm", OneOf(CERTIFICATE_ALGORITHMS), "SunX509" => NoEffect;
    /// How certificates are checked. Floodmark checks them as PKIX does, whichever of Java's algorithms is named.
    TRUST_MANAGER: "ssl.trustmanager.algorithm", OneOf(CERTIFICATE_ALGORITHMS), "PKIX" => NoEffect;
    /// The class that sets up TLS.
    TLS_ENGINE_CLASS: "ssl.engine.factory.class", Class(&["DefaultSslEngineFactory"]);
    /// The class that derives a principal from a connection.
    PRINCIPAL_BUILDER_CLASS: "principal.builder.class", Class(&["DefaultKafkaPrincipalBuilder"]),
        "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder";
    /// The mechanisms that a SASL listener offers. If unset: GSSAPI, if the listener has a login module for Kerberos.
    ENABLED_MECHANISMS: "sasl.enabled.mechanisms", ListOf(MECHANISMS);
    /// A JAAS login module with its options: this node's own username and password, for PLAIN a user_NAME option for
    /// each user, and for SCRAM a scram_user_NAME option for each user that is not stored in the cluster.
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
    /// The first part of the brokers' Kerberos principals, such as kafka. If unset: the login module's serviceName.
    KERBEROS_SERVICE_NAME: "sasl.kerberos.service.name", Text;
    /// The rules that map a Kerberos principal to a user name.
    KERBEROS_NAME_RULES: "sasl.kerberos.principal.to.local.rules", List, "DEFAULT";
    /// The class that checks a client's credentials.
    SERVER_HANDLER_CLASS: "sasl.server.callback.handler.class", Class(&[
        "PlainServerCallbackHandler", "ScramServerCallbackHandler", "OAuthBearerValidatorCallbackHandler",
        "SaslServerCallbackHandler",
    ]);
    /// The class that checks a client's OAUTHBEARER token.
    TOKEN_VALIDATOR_CLASS: "sasl.oauthbearer.jwt.validator.class", Class(&["DefaultJwtValidator", "BrokerJwtValidator"]),
        "org.apache.kafka.common.security.oauthbearer.DefaultJwtValidator";
    /// The class that logs this node in.
    LOGIN_CLASS: "sasl.login.class", Class(&["DefaultLogin", "KerberosLogin", "OAuthBearerRefreshingLogin"]);
    /// The class that gets this node's credentials.
    LOGIN_HANDLER_CLASS: "sasl.login.callback.handler.class", Class(&["OAuthBearerLoginCallbackHandler"]);
    /// The class that presents this node's credentials.
    CLIENT_HANDLER_CLASS: "sasl.client.callback.handler.class", Class(&[
        "SaslClientCallbackHandler", "KerberosClientCallbackHandler", "OAuthBearerSaslClientCallbackHandler",
    ]);
    /// The class that gets this node's OAUTHBEARER token.
    TOKEN_RETRIEVER_CLASS: "sasl.oauthbearer.jwt.retriever.class",
        Class(&["DefaultJwtRetriever", "ClientCredentialsJwtRetriever", "FileJwtRetriever"]),
        "org.apache.kafka.common.security.oauthbearer.DefaultJwtRetriever";
}
