"""Runs `floodmark cluster`, and calls its chaos controls."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from http.client import HTTPConnection
from importlib.metadata import files
from typing import Any
from urllib.parse import urlsplit

Node = int | str
"""A node's id, "controller", "leader:TOPIC-PARTITION" or "coordinator:GROUP". An end of a link may be "clients"."""


class FloodmarkError(Exception):
    """The cluster did not start, or cannot do what was asked."""


class Cluster:
    """A running cluster on free ports, which `close` or the end of a `with` block removes.

    Each fault returns once it is in effect. Those that name one node return its id.
    """

    def __init__(
        self, nodes: int = 3, topics: Mapping[str, int] | None = None, settings: Mapping[str, object] | None = None
    ) -> None:
        """`topics` gives the number of partitions of each topic to create. `settings` apply to every node."""
        command = [_find_binary(), "cluster", "--port=0", "--temp", "--json", f"--nodes={nodes}"]
        command += [f"--topic={name}:{partitions}" for name, partitions in (topics or {}).items()]
        command += [f"--override={key}={value}" for key, value in (settings or {}).items()]
        # The cluster lasts as long as `cat`, which ends when this process does, even by SIGKILL.
        command += ["--", "cat"]
        self._messages = tempfile.TemporaryFile("a+")  # noqa: SIM115 (`close` closes it)
        # In a session of its own, the cluster outlasts a Ctrl-C until the test has cleaned up.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._messages, start_new_session=True
        )
        assert self._process.stdout is not None
        try:
            line = self._process.stdout.readline()
        except BaseException:
            # Ctrl-C or a test's timeout has ended the wait, and nobody else could close the cluster.
            self.close()
            raise
        if not line:
            self._process.wait()
            problem = self.messages()
            self.close()
            raise FloodmarkError(problem)
        ready = json.loads(line)
        self.bootstrap_servers: str = ready["bootstrap_servers"]
        self.data_dir: str = ready["data_dir"]
        self._chaos_address: str = urlsplit(ready["chaos_url"]).netloc
        self._chaos_token: str = ready["chaos_token"]

    def __enter__(self) -> "Cluster":  # noqa: PYI034 (`Self` needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process.returncode is None:
            # Closing the pipe would not do, since a forked child of this process may hold it too.
            self._process.terminate()
        self._process.__exit__(None, None, None)
        self._messages.close()

    def messages(self) -> str:
        """What the cluster has printed: warnings about its settings, and nodes that went down by themselves."""
        self._messages.seek(0)
        return self._messages.read().strip()

    def kill(self, node: Node) -> int:
        return self._apply_to_node("kill", node)

    def stop(self, node: Node) -> int:
        return self._apply_to_node("stop", node)

    def start(self, node: int) -> int:
        return self._apply_to_node("start", node)

    def pause(self, node: Node) -> int:
        return self._apply_to_node("pause", node)

    def resume(self, node: int) -> int:
        return self._apply_to_node("resume", node)

    def isolate(self, node: Node) -> int:
        return self._apply_to_node("isolate", node)

    def slow_disk(self, node: Node, ms: int) -> int:
        return self._apply_to_node("slow-disk", node, ms=ms)

    def fill_disk(self, node: Node) -> int:
        return self._apply_to_node("fill-disk", node)

    def wipe(self, node: Node) -> int:
        return self._apply_to_node("wipe", node)

    def cut(self, source: Node, target: Node, *, one_way: bool = False) -> None:
        self.apply({"fault": "cut", "from": source, "to": target, "one_way": one_way})

    def delay(self, source: Node, target: Node | None = None, *, ms: int) -> None:
        self.apply({"fault": "delay", "from": source, "to": target, "ms": ms})

    def reconnect(self, source: Node, target: Node) -> None:
        self.apply({"fault": "reconnect", "from": source, "to": target})

    def requests(self, **fields: object) -> None:
        """Takes the flags of `floodmark chaos requests`, as in `requests(api="Produce", drop_reply=True, count=1)`."""
        self.apply({"fault": "requests", **fields})

    def rebalance(self, group: str | None = None) -> None:
        self.apply({"fault": "rebalance", "group": group})

    def time_out_transaction(self, transactional_id: str | None = None) -> None:
        self.apply({"fault": "time-out-transaction", "id": transactional_id})

    def elect_unclean(self, partition: str) -> None:
        self.apply({"fault": "elect-unclean", "partition": partition})

    def heal(self) -> None:
        self.apply({"fault": "heal"})

    def apply(self, fault: Mapping[str, object]) -> dict[str, Any]:
        """Applies a fault that is given as in the JSON of the chaos controls."""
        return self._call("POST", "/faults", json.dumps(dict(fault)))

    def status(self) -> dict[str, Any]:
        """What `floodmark chaos status --json` prints."""
        return self._call("GET", "/status")

    def _apply_to_node(self, fault: str, node: Node, **fields: object) -> int:
        return int(self.apply({"fault": fault, "node": node, **fields})["node"])

    def _call(self, method: str, path: str, body: str | None = None) -> dict[str, Any]:
        # Unlike urllib, this never hands the token to a proxy from the environment.
        connection = HTTPConnection(self._chaos_address)
        try:
            connection.request(method, path, body, {"Authorization": f"Bearer {self._chaos_token}"})
            response = connection.getresponse()
            reply: dict[str, Any] = json.load(response)
        except OSError as error:
            raise FloodmarkError(f"the cluster does not answer: {error}") from error
        finally:
            connection.close()
        if response.status != 200:
            raise FloodmarkError(reply["error"])
        return reply


def _find_binary() -> str:
    """The binary that was installed with this package, whatever is on the PATH."""
    for file in files("floodmark") or []:
        if file.name == "floodmark":
            return str(file.locate())
    raise FloodmarkError("this package was installed without its binary")
