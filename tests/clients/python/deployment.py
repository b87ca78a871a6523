"""Prints each node's environment from a compose file or a StatefulSet as JSON, with every address made local.

The arguments are the file and the first of twelve free ports. A StatefulSet is scaled up by one.
"""

import json
import re
import sys
from pathlib import Path

import yaml


def of_pod(container, index):
    fields = {"metadata.namespace": "tests", "metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
    variables = {}
    for each in container["env"]:
        value = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], value)
    return variables


def read(path):
    """Returns each node's host name, its environment variables, and the ports that it publishes."""
    document = list(yaml.safe_load_all(Path(path).read_text()))[-1]
    if "services" in document:
        services = document["services"].values()
        return [(each["hostname"], each["environment"], [port.split(":")[1:] for port in each["ports"]]) for each in services]
    name, spec = document["metadata"]["name"], document["spec"]
    [container] = spec["template"]["spec"]["containers"]
    return [(f"{name}-{at}.{spec['serviceName']}.tests.svc", of_pod(container, at), []) for at in range(spec["replicas"] + 1)]


def main(path, first_port):
    nodes, moved = read(path), {}
    hosts = [host for host, _, _ in nodes]
    published = {outer: (host, inner) for host, _, ports in nodes for outer, inner in ports}

    def move(own_host, host, port):
        place = published[port] if host == "localhost" else (own_host if host in ("", "0.0.0.0") else host, port)
        assert place[0] in hosts, place
        return f"127.0.0.1:{moved.setdefault(place, first_port + len(moved))}"

    def on_this_machine(own_host, value):
        return re.sub(r"([\w.-]*):(\d+)", lambda found: move(own_host, *found.groups()), value)

    print(json.dumps([{name: on_this_machine(host, value) for name, value in own.items()} for host, own, _ in nodes]))


main(sys.argv[1], int(sys.argv[2]))
