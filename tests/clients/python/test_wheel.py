"""Tests of the floodmark package itself. tests/clients/examples.rs runs them where the wheel is installed."""

import os
import subprocess
import sys
import time

import pytest
from floodmark import Cluster, FloodmarkError


def test_each_method_applies_its_fault(floodmark_cluster):
    cluster = floodmark_cluster
    assert (cluster.kill(1), cluster.start(1), cluster.stop(1), cluster.wipe(1)) == (1, 1, 1, 1)
    assert (cluster.pause(2), cluster.resume(2), cluster.slow_disk(2, 5), cluster.fill_disk(3)) == (2, 2, 2, 3)
    cluster.isolate(1)
    cluster.reconnect(1, 2)
    cluster.cut(2, "clients", one_way=True)
    cluster.delay(2, 3, ms=7)
    status = cluster.status()
    disks = [(node["flush_delay_ms"], node["is_disk_full"]) for node in status["nodes"]]
    assert disks == [(0, False), (5, False), (0, True)]
    links = [(link["from"], link["to"], link["delay_ms"]) for link in status["links"]]
    assert links == [(1, 3, 0), (2, 3, 7), (2, "clients", 0), (3, 1, 0), (3, 2, 7)]
    cluster.heal()
    assert [node["state"] for node in cluster.status()["nodes"]] == ["ready"] * 3


def test_a_fault_that_cannot_apply_says_why(floodmark_cluster):
    for fault, name, reason in [
        (floodmark_cluster.rebalance, "billing", "has no members"),
        (floodmark_cluster.time_out_transaction, "payments", "has no open transaction"),
        (floodmark_cluster.elect_unclean, "orders-0", "there is no topic"),
    ]:
        with pytest.raises(FloodmarkError, match=reason):
            fault(name)


def test_a_cluster_that_cannot_start_says_why():
    with pytest.raises(FloodmarkError, match="num.partitions"):
        Cluster(settings={"num.partitions": "many"})


def test_a_cluster_ends_with_the_process_that_started_it():
    program = "import floodmark, os; c = floodmark.Cluster(); print(c.data_dir, flush=True); os.kill(os.getpid(), 9)"
    data_dir = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stdout
    assert "floodmark-cluster-" in data_dir
    while os.path.exists(data_dir.strip()):
        time.sleep(0.02)
