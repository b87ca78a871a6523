//! Renders the chart in `deploy/helm` with Helm, and runs its pods as processes on loopback.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::containers::{Container, DEPLOY, Deployment};
use crate::harness::{Process, floodmark, wait_until};
use crate::http::Http;
use crate::secured::CertificateAuthority;
use crate::tour::INSTALL_DIRECTORY;

/// Has the characters that are special to Kubernetes, a shell, a properties file, JAAS or a config provider.
const AWKWARD_TEXT: &str = r#"a\tb\ "c" 'd' $(NODE_USER) $$ ${secret:HOME} & é;"#;

/// Runs Helm on the chart. Values are YAML, of which JSON is a part.
fn helm(arguments: &[&str], values: &Value) -> Process {
    let mut helm = Command::new(INSTALL_DIRECTORY.join("helm/bin/helm"));
    helm.args(arguments).arg(format!("{DEPLOY}/helm"));
    helm.args(["--namespace", "tests", "--kube-version", "1.28.0", "--values", "-"]);
    Process::with_input(&mut helm, &values.to_string())
}

/// The chart, rendered as the release `events`.
struct Release {
    deployment: Deployment,
    containers: Vec<Container>,
    /// Holds the Secrets' files.
    _directory: TempDir,
}

impl Release {
    /// Each of `secrets` is `NAME/KEY` and the content.
    fn render(values: &Value, secrets: &[(&str, &str)]) -> Self {
        helm(&["lint", "--strict"], values).output();
        let directory = TempDir::new().unwrap();
        for (key, content) in secrets {
            let path = directory.path().join(key);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let manifests = directory.path().join("manifests.yaml");
        fs::write(&manifests, helm(&["template", "events"], values).output()).unwrap();
        let deployment =
            Deployment::read(manifests.to_str().unwrap(), &["--secrets", directory.path().to_str().unwrap()]);
        let containers = deployment.nodes.iter().map(|_| Container::new()).collect();
        Self { deployment, containers, _directory: directory }
    }

    fn spec(&self, kind: &str, name: &str) -> &Value {
        let is_wanted = |document: &&Value| document["kind"] == kind && document["metadata"]["name"] == name;
        &self.deployment.documents.iter().find(is_wanted).unwrap()["spec"]
    }

    fn pod(&self) -> &Value {
        &self.spec("StatefulSet", "events")["template"]["spec"]
    }

    /// Runs a program in a pod, as `kubectl exec` does.
    fn exec(&self, pod: usize, command: &[&str], input: &str) -> Process {
        let mut program = self.containers[pod].command(command[0]);
        Process::with_input(program.args(&command[1..]).envs(&self.deployment.nodes[pod]), input)
    }

    fn as_node(&self, arguments: &str) -> Process {
        self.exec(0, &Vec::from_iter(["as-node"].into_iter().chain(arguments.split(' '))), "")
    }

    /// Starts every pod's command, and waits until all of its probes pass.
    fn start(&self, authority: Option<&CertificateAuthority>) -> Vec<Process> {
        let container = &self.pod()["containers"][0];
        let command = Vec::from_iter(container["command"].as_array().unwrap().iter().flat_map(Value::as_str));
        let mut pods = Vec::from_iter((0..self.containers.len()).map(|pod| self.exec(pod, &command, "")));
        for (index, pod) in pods.iter_mut().enumerate() {
            pod.wait_for_output("Floodmark is ready");
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                let request = &container[probe]["httpGet"];
                let http = self.http(index, &request["scheme"].as_str().unwrap().to_lowercase(), authority);
                http.wait_for_status(request["path"].as_str().unwrap(), 200);
            }
            let log = pod.stdout() + &pod.stderr();
            assert!(!log.contains("unknown setting") && !log.contains("no effect"), "{log}");
        }
        pods
    }

    fn http(&self, pod: usize, scheme: &str, authority: Option<&CertificateAuthority>) -> Http {
        let http = Http::new(format!("{scheme}://{}", self.deployment.nodes[pod]["KAFKA_HTTP_LISTENER"]));
        match authority {
            Some(authority) => http.with_tls(&authority.truststore_path(), None),
            None => http,
        }
    }

    /// Runs a command from outside the pods, against a listener of the first.
    fn client(&self, listener: &str, properties: &str, arguments: &str) -> Process {
        let mut listeners = self.deployment.nodes[0]["KAFKA_ADVERTISED_LISTENERS"].split(',');
        let server = listeners.find_map(|each| each.strip_prefix(listener)?.strip_prefix("://")).unwrap();
        let mut command = floodmark();
        command.args(arguments.split(' ')).args(["--bootstrap-server", server, "--command-config", "/dev/stdin"]);
        Process::with_input(&mut command, properties)
    }

    fn assert_refuses(&self, listener: &str, properties: &str) {
        let mut client = self.client(listener, &format!("{properties}default.api.timeout.ms=2000\n"), "topics list");
        assert_eq!(client.wait().code(), Some(1), "{listener} admits {properties}");
    }
}

/// Returns the nodes' key store and trust store, and the properties with which a client trusts the nodes.
fn issue_node_certificate(authority: &CertificateAuthority) -> (String, String, String) {
    let keystore = fs::read_to_string(authority.issue("node", &["127.0.0.1"])).unwrap();
    let truststore = authority.truststore_path();
    (keystore, fs::read_to_string(&truststore).unwrap(), format!("ssl.truststore.location={truststore}\n"))
}

#[test]
#[ignore = "needs Helm and Python"]
fn the_charts_defaults_form_a_cluster_that_survives_the_loss_of_a_pod() {
    let release = Release::render(&json!({}), &[]);
    let mut pods = release.start(None);
    assert_eq!(pods.len(), 3);
    release.client("CLIENTS", "", "produce t before").output();
    release.as_node("health --restart 2 --wait").output();
    pods[2].stop();
    release.client("CLIENTS", "", "produce t after").output();
    assert_eq!(release.client("CLIENTS", "", "consume t --until-end").output(), "before\nafter\n");
    assert!(release.containers.iter().all(|container| container.volume().join("t-0").is_dir()));
    assert_eq!(release.as_node("health --restart 1").wait().code(), Some(3));
    for line in (pods[0].stdout() + &pods[0].stderr()).lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok(), "{line}");
    }
}

#[test]
#[ignore = "needs Helm and Python"]
fn the_charts_defaults_are_as_closed_and_as_careful_as_the_plain_manifest() {
    let release = Release::render(&json!({}), &[]);
    let plain = Deployment::read(&format!("{DEPLOY}/kubernetes.yaml"), &[]);
    let plain_set = &plain.documents.last().unwrap()["spec"];
    let set = release.spec("StatefulSet", "events");
    for field in [
        "/updateStrategy",
        "/podManagementPolicy",
        "/volumeClaimTemplates",
        "/template/spec/automountServiceAccountToken",
        "/template/spec/enableServiceLinks",
        "/template/spec/terminationGracePeriodSeconds",
        "/template/spec/securityContext",
        "/template/spec/containers/0/image",
        "/template/spec/containers/0/securityContext",
        "/template/spec/containers/0/startupProbe/httpGet/path",
    ] {
        assert_eq!(set.pointer(field).unwrap(), plain_set.pointer(field).unwrap(), "{field}");
    }
    let image = format!("localhost/floodmark:{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(release.pod()["containers"][0]["image"], image);
    assert_eq!(release.deployment.nodes[0]["KAFKA_HTTP_CONSOLE_LOCAL_ONLY"], "true");

    let labels = &set["template"]["metadata"]["labels"];
    let own_pods = json!({ "matchLabels": labels });
    assert_eq!(release.spec("PodDisruptionBudget", "events"), &json!({ "maxUnavailable": 1, "selector": own_pods }));
    assert_eq!(&release.spec("Service", "events")["selector"], labels);
    let headless = release.spec("Service", set["serviceName"].as_str().unwrap());
    assert_eq!((&headless["selector"], &headless["publishNotReadyAddresses"]), (labels, &json!(true)));

    let policy = release.spec("NetworkPolicy", "events");
    let between_nodes = json!({
        "from": [{ "podSelector": own_pods }],
        "ports": [{ "port": "kafka" }, { "port": "controller" }, { "port": "internal" }],
    });
    let clients = json!({ "from": [{ "podSelector": {} }], "ports": [{ "port": "kafka" }] });
    let metrics = json!({ "from": [{ "namespaceSelector": {} }], "ports": [{ "port": "http" }] });
    assert_eq!((&policy["podSelector"], &policy["ingress"]), (&own_pods, &json!([between_nodes, clients, metrics])));
    let closed = Release::render(&json!({ "networkPolicy": { "clients": [], "metrics": [] } }), &[]);
    assert_eq!(closed.spec("NetworkPolicy", "events")["ingress"], json!([between_nodes]));
}

#[test]
#[ignore = "needs Helm and Python"]
fn with_tls_and_sasl_the_chart_forms_a_cluster_that_needs_a_login_and_an_acl() {
    let authority = CertificateAuthority::new();
    let (keystore, truststore, trust) = issue_node_certificate(&authority);
    let values = json!({
        "tls": { "secretName": "tls" },
        "sasl": { "secretName": "nodes", "mechanisms": ["SCRAM-SHA-512", "PLAIN"], "superUsers": ["User:admin"] },
        "secretSettings": { "listener.name.clients.plain.sasl.jaas.config": { "name": "users", "key": "jaas" } },
    });
    let secrets = [
        ("tls/tls-combined.pem", keystore.as_str()),
        ("tls/ca.crt", &truststore),
        ("nodes/password", &format!("{AWKWARD_TEXT}\n")),
        ("users/jaas", r#"PlainLoginModule required user_admin="quote\"d";"#),
    ];
    let release = Release::render(&values, &secrets);
    let _pods = release.start(Some(&authority));
    let login = |mechanism: &str, user: &str, password: &str| {
        let module = if mechanism == "PLAIN" { "PlainLoginModule" } else { "ScramLoginModule" };
        format!(
            "{trust}security.protocol=SASL_SSL\nsasl.mechanism={mechanism}\n\
             sasl.jaas.config={module} required username='{user}' password='{password}';\n"
        )
    };

    release.client("CLIENTS", &login("PLAIN", "admin", "quote\"d"), "produce t paid").output();
    release.exec(0, &["as-node", "users", "set", "alice"], "wonderland\n").output();
    let alice = login("SCRAM-SHA-512", "alice", "wonderland");
    wait_until("alice can log in", || release.client("CLIENTS", &alice, "topics list").wait().success());
    let read = || release.client("CLIENTS", &alice, "consume t --until-end");
    assert_eq!(read().wait().code(), Some(1));
    release.as_node("acls allow User:alice read --topic t").output();
    wait_until("alice may read", || read().wait().success());
    assert_eq!(read().output(), "paid\n");

    release.assert_refuses("CLIENTS", "");
    release.assert_refuses("CLIENTS", &format!("{trust}security.protocol=SSL\n"));
    release.assert_refuses("INTERNAL", &alice);
    assert_eq!(release.http(0, "https", Some(&authority)).status("/metrics"), 401);

    // A password in the metadata takes precedence, so this login shows that the Secret's text arrived unchanged.
    release.exec(0, &["as-node", "users", "set", "floodmark-node"], &format!("{AWKWARD_TEXT}\n")).output();
    wait_until("the nodes' user is listed", || release.as_node("users list").output().contains("floodmark-node"));
    release.as_node("health --restart 1 --wait").output();
}

#[test]
#[ignore = "needs Helm and Python"]
fn with_sasl_alone_or_certificates_alone_no_listener_is_open() {
    let authority = CertificateAuthority::new();
    let (keystore, truststore, trust) = issue_node_certificate(&authority);
    let secrets = [("tls/node", keystore.as_str()), ("tls/authority", &truststore), ("nodes/password", "secret")];
    let tls =
        json!({ "secretName": "tls", "keystore": "node", "truststore": "authority", "requireClientCertificate": true });
    for (values, authority, anonymous) in [
        (json!({ "replicas": 2, "voters": 1, "sasl": { "secretName": "nodes" } }), None, String::new()),
        (
            json!({ "replicas": 2, "voters": 1, "tls": tls }),
            Some(&authority),
            format!("{trust}security.protocol=SSL\n"),
        ),
    ] {
        let release = Release::render(&values, &secrets);
        let _pods = release.start(authority);
        release.as_node("topics create t --replication-factor 2").output();
        for listener in ["CLIENTS", "INTERNAL"] {
            release.assert_refuses(listener, &anonymous);
        }
        if let Some(authority) = authority {
            let with_certificate = format!("{anonymous}ssl.keystore.location={}\n", authority.issue("ann", &[]));
            release.client("CLIENTS", &with_certificate, "produce t paid").output();
        }
    }
}

#[test]
#[ignore = "needs Helm and Python"]
fn values_reach_the_pod_and_the_node_unchanged() {
    let values = json!({
        "replicas": 1,
        "voters": 1,
        "image": { "repository": "own/floodmark", "tag": "1.10", "pullPolicy": "Never", "pullSecrets": ["no"] },
        "storage": { "size": "1Ti", "className": "fast" },
        "resources": { "limits": { "memory": "4Gi" } },
        "settings": {
            "log.retention.ms": 604_800_001,
            "auto.create.topics.enable": false,
            "broker.rack": AWKWARD_TEXT,
        },
        "secretFiles": "files",
        "spreadOver": ["topology.kubernetes.io/zone"],
        "nodeSelector": { "disk": "true" },
        "tolerations": [{ "key": "brokers", "operator": "Exists" }],
        "priorityClassName": "123",
        "podAnnotations": { "note": "two\nlines: {{ .Release.Name }}" },
    });
    let release = Release::render(&values, &[("files/keytab", "")]);
    let set = release.spec("StatefulSet", "events");
    for (field, expected) in [
        ("/volumeClaimTemplates/0/spec/resources/requests/storage", &values["storage"]["size"]),
        ("/volumeClaimTemplates/0/spec/storageClassName", &values["storage"]["className"]),
        ("/template/metadata/annotations", &values["podAnnotations"]),
        ("/template/spec/imagePullSecrets/0/name", &values["image"]["pullSecrets"][0]),
        ("/template/spec/nodeSelector", &values["nodeSelector"]),
        ("/template/spec/tolerations", &values["tolerations"]),
        ("/template/spec/priorityClassName", &values["priorityClassName"]),
        ("/template/spec/topologySpreadConstraints/0/topologyKey", &values["spreadOver"][0]),
        ("/template/spec/volumes/0/secret/secretName", &values["secretFiles"]),
        ("/template/spec/containers/0/image", &json!("own/floodmark:1.10")),
        ("/template/spec/containers/0/imagePullPolicy", &values["image"]["pullPolicy"]),
        ("/template/spec/containers/0/resources/limits", &values["resources"]["limits"]),
    ] {
        assert_eq!(set.pointer(field), Some(expected), "{field}");
    }

    let _pod = release.start(None);
    let described = release.as_node("configs describe --broker 0 --json").output();
    for value in ["604800001", AWKWARD_TEXT] {
        assert!(described.contains(&json!(value).to_string()), "{described}");
    }
}

#[test]
#[ignore = "needs Helm"]
fn the_chart_refuses_values_that_it_could_not_honor() {
    let secret = json!({ "name": "secret", "key": "key" });
    for (values, problem) in [
        (json!({ "replicaCount": 5 }), "replicaCount"),
        (json!({ "sasl": { "enabled": true } }), "enabled"),
        (json!({ "name": "my.cluster" }), "cannot name a Service"),
        (json!({ "replicas": 2 }), "the quorum has 3 voters"),
        (json!({ "voters": 2 }), "voters"),
        (json!({ "tls": { "requireClientCertificate": true } }), "need tls.secretName"),
        (json!({ "sasl": { "superUsers": ["User:admin"] } }), "need sasl.secretName"),
        (json!({ "settings": { "listeners": "PLAINTEXT://:9092" } }), "listeners follows from the chart's values"),
        (json!({ "settings": { "log": { "retention": { "ms": 1 } } } }), "settings"),
        (json!({ "settings": { "log.retention.ms": i64::MAX } }), "log.retention.ms"),
        (json!({ "settings": { "broker.rack": "a" }, "secretSettings": { "broker.rack": secret } }), "is in both"),
    ] {
        let mut template = helm(&["template", "events"], &values);
        assert!(!template.wait().success() && template.stderr().contains(problem), "{values}: {}", template.stderr());
    }
}
