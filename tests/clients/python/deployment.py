"""Prints, as JSON, the documents of a compose file or of Kubernetes' manifests, and each node's environment.

In the environments every address is moved to loopback, and every mounted path to this machine.
"""

import argparse
import json
import re
from pathlib import Path

import yaml

NAMESPACE = "tests"
ADDRESS_VARIABLE = re.compile(r"KAFKA_.*(LISTENERS?|VOTERS|SERVERS|URL)")


def expand(text, variables):
    """Expands a value as Kubernetes does: $$ is a dollar sign, and $(NAME) is an earlier variable."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", text)


def mounted_paths(pod, secrets):
    """Maps each path in the container to one here. The data volume is the node's working directory."""
    volumes = {volume["name"]: volume["secret"] for volume in pod.get("volumes", [])}
    paths = {}
    for mount in pod["containers"][0]["volumeMounts"]:
        if mount["name"] == "data":
            paths[mount["mountPath"]] = "."
            continue
        secret = volumes[mount["name"]]
        directory = secrets / secret["secretName"]
        if "items" in secret:
            paths |= {f"{mount['mountPath']}/{item['path']}": str(directory / item["key"]) for item in secret["items"]}
        else:
            paths |= {f"{mount['mountPath']}/{file.name}": str(file) for file in directory.iterdir()}
    return paths


def environment_of_pod(pod, index, secrets):
    fields = {"metadata.namespace": NAMESPACE, "metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
    paths = mounted_paths(pod, secrets)
    [container] = pod["containers"]
    variables = {}
    for each in container["env"]:
        assert each["name"] not in variables, each
        match each:
            case {"value": str(text)}:
                value = expand(paths.get(text, text), variables)
            case {"valueFrom": {"fieldRef": {"fieldPath": field}}}:
                value = fields[field]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = (secrets / name / key).read_text()
            case _:
                raise ValueError(each)
        variables[each["name"]] = value
    bound = re.findall(r":(\d+)", variables["KAFKA_LISTENERS"] + "," + variables["KAFKA_HTTP_LISTENER"])
    assert sorted(map(int, bound)) == sorted(port["containerPort"] for port in container["ports"]), bound
    return variables


def read_nodes(documents, arguments):
    """Returns each node's host name, its environment variables, and the ports that it publishes."""
    if "services" in documents[0]:
        services = documents[0]["services"].values()
        return [
            (each["hostname"], each["environment"], [port.split(":")[1:] for port in each["ports"]]) for each in services
        ]
    [stateful_set] = [document for document in documents if document["kind"] == "StatefulSet"]
    name, spec = stateful_set["metadata"]["name"], stateful_set["spec"]
    return [
        (
            f"{name}-{index}.{spec['serviceName']}.{NAMESPACE}.svc",
            environment_of_pod(spec["template"]["spec"], index, arguments.secrets),
            [],
        )
        for index in range(spec["replicas"] + arguments.extra_pod)
    ]


def move_to_loopback(nodes, first_port):
    moved = {}
    hosts = [host for host, _, _ in nodes]
    published = {outer: (host, inner) for host, _, ports in nodes for outer, inner in ports}

    def move(own_host, host, port):
        place = published[port] if host == "localhost" else (own_host if host in ("", "0.0.0.0") else host, port)
        assert place[0] in hosts, place
        return f"127.0.0.1:{moved.setdefault(place, first_port + len(moved))}"

    def move_all(own_host, name, value):
        if not ADDRESS_VARIABLE.fullmatch(name):
            return value
        return re.sub(r"([\w.-]*):(\d+)", lambda found: move(own_host, *found.groups()), value)

    return [{name: move_all(host, name, value) for name, value in own.items()} for host, own, _ in nodes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("first_port", type=int, help="the first of sixteen free ports")
    parser.add_argument("--extra-pod", action="store_true", help="scale a StatefulSet up by one")
    parser.add_argument("--secrets", type=Path, help="holds a directory for each Secret, with a file for each key")
    arguments = parser.parse_args()
    documents = list(yaml.safe_load_all(arguments.file.read_text()))
    nodes = move_to_loopback(read_nodes(documents, arguments), arguments.first_port)
    print(json.dumps({"documents": documents, "nodes": nodes}))


main()
