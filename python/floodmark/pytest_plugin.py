"""The `floodmark_cluster` fixture, which pytest finds by this package's entry point."""

import sys
from collections.abc import Iterator

import pytest

from floodmark.cluster import Cluster


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "floodmark(nodes, topics, settings): the arguments of the test's cluster")


@pytest.fixture
def floodmark_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """A new cluster for this test, as the `floodmark` marker describes it."""
    marker = request.node.get_closest_marker("floodmark")
    with Cluster(*marker.args, **marker.kwargs) if marker else Cluster() as cluster:
        yield cluster
        if messages := cluster.messages():
            print(messages, file=sys.stderr)
