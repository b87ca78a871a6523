//! Tests Kerberos logins against MIT's KDC, which each test runs on loopback with a database of its own.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Cluster, Process, floodmark, free_ports, wait_until};
use crate::kafka::java;
use crate::secured::AUTHORIZER;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The realm `TESTS`, with a keytab for each of the principals `kafka/127.0.0.1`, `alice` and `bob`.
struct Realm {
    _kdc: Process,
    directory: TempDir,
}

impl Realm {
    fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().display();
        let address = format!("127.0.0.1:{}", free_ports(1));
        let settings = format!(
            "[libdefaults]\ndefault_realm = TESTS\ndns_lookup_kdc = false\ndns_lookup_realm = false\nrdns = false\n\
             dns_canonicalize_hostname = false\nudp_preference_limit = 1\ndefault_ccache_name = {path}/tickets\n\
             [realms]\nTESTS = {{\nkdc = {address}\nkdc_listen = {address}\nkdc_tcp_listen = {address}\n\
             database_name = {path}/database\nkey_stash_file = {path}/stash\n}}\n"
        );
        fs::write(directory.path().join("krb5.conf"), settings).unwrap();
        let start = |line: &str| {
            let variables = ["KRB5_CONFIG", "KRB5_KDC_PROFILE"].map(|name| (name, directory.path().join("krb5.conf")));
            let line = format!("PATH=$PATH:/usr/sbin exec {line}");
            Process::start(Command::new("sh").current_dir(&directory).envs(variables).args(["-c", &line]))
        };
        start("kdb5_util create -s -P master").output();
        for (principal, keytab) in [("kafka/127.0.0.1", "kafka"), ("alice", "alice"), ("bob", "bob")] {
            start(&format!("kadmin.local addprinc -randkey {principal}")).output();
            start(&format!("kadmin.local ktadd -k {keytab}.keytab {principal}")).output();
        }
        let kdc = start("krb5kdc -n");
        wait_until("the KDC gives tickets", || start("kinit -kt alice.keytab alice").wait().success());
        Self { _kdc: kdc, directory }
    }

    fn path(&self, file: &str) -> String {
        self.directory.path().join(file).display().to_string()
    }

    /// The settings with which Java and Floodmark log in as `principal`.
    fn login(&self, principal: &str) -> [String; 2] {
        let keytab = self.path(&format!("{}.keytab", principal.split('/').next().unwrap()));
        let module = format!(
            "sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true \
             keyTab=\"{keytab}\" principal=\"{principal}@TESTS\";"
        );
        [module, "sasl.kerberos.service.name=kafka".to_owned()]
    }

    fn client_file(&self, cluster: &Cluster, principal: &str) -> String {
        let properties =
            format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI\n{}", self.login(principal).join("\n"));
        cluster.write_file(&principal.replace('/', "-"), &properties)
    }
}

#[test]
#[ignore = "needs MIT Kerberos, Java, Maven and kcat"]
fn nodes_commands_java_and_librdkafka_log_in_and_get_the_principals_of_the_rules() {
    let realm = Realm::start();
    let realm_file = realm.path("krb5.conf");
    let [module, service] = realm.login("kafka/127.0.0.1");
    let cluster = Cluster::start(
        3,
        &[
            "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
            "sasl.enabled.mechanisms=GSSAPI",
            "sasl.mechanism.inter.broker.protocol=GSSAPI",
            "sasl.mechanism.controller.protocol=GSSAPI",
            "sasl.kerberos.principal.to.local.rules=RULE:[1:$1@$0](a.*@TESTS)s/@.*//U,DEFAULT",
            "connections.max.reauth.ms=2000",
            "offsets.topic.num.partitions=1",
            "super.users=User:kafka",
            AUTHORIZER,
            &module,
            &service,
            &format!("java.security.krb5.conf={realm_file}"),
        ],
    );
    let command = |principal: &str, arguments: &str| {
        let flags = ["-b", &cluster.bootstrap(), "--command-config", &realm.client_file(&cluster, principal)];
        Process::start(floodmark().env("KRB5_CONFIG", &realm_file).args(arguments.split(' ')).args(flags))
    };
    command("kafka/127.0.0.1", "acls allow User:ALICE all --topic * --group *").output();
    wait_until("the ACL applies", || command("alice", "produce t from-floodmark").wait().success());
    assert!(command("bob", "produce t x").error_line().contains("TopicAuthorizationFailed"));

    let mut java = java(&format!("{ROOT}/tests/clients/java/Logins.java"), "error");
    // Without a hosts file, Java asks for the principal of 127.0.0.1 and not that of localhost.
    java.env("JAVA_TOOL_OPTIONS", format!("-Djava.security.krb5.conf={realm_file} -Djdk.net.hosts.file=/dev/null"));
    java.args([cluster.bootstrap(), realm.client_file(&cluster, "alice")]);
    assert_eq!(Process::start(&mut java).output(), "java-GSSAPI\n");

    // The tickets are those that `Realm::start` has got.
    let mut kcat = Command::new("kcat");
    kcat.env("KRB5_CONFIG", &realm_file).args(["-b", &cluster.bootstrap(), "-C", "-t", "t", "-e", "-q"]);
    for setting in
        ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=GSSAPI", "sasl.kerberos.min.time.before.relogin=0"]
    {
        kcat.args(["-X", setting]);
    }
    assert_eq!(Process::start(&mut kcat).output(), "from-floodmark\n");
}

#[test]
#[ignore = "needs MIT Kerberos"]
fn a_check_says_that_a_keytab_lacks_the_listeners_principal() {
    let realm = Realm::start();
    let [module, service] = realm.login("kafka/elsewhere");
    let settings = format!(
        "listeners=SASL_PLAINTEXT://127.0.0.1:1\nsasl.enabled.mechanisms=GSSAPI\n{module}\n{service}\njava.security.krb5.conf={}",
        realm.path("krb5.conf")
    );
    fs::write(realm.path("node"), settings).unwrap();
    let mut check = Process::start(floodmark().args(["serve", "--check", &realm.path("node")]));
    assert!(!check.wait().success());
    assert!(check.stdout().contains("cannot use the keys of kafka/elsewhere@TESTS"), "{}", check.stdout());
}
