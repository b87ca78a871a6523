"""The parts of the scenario in tests/clients/tour.rs that the three Python programs share."""

import os
import sys
import time

SERVERS, GO_ON, PROTOCOL = sys.argv[1:]
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
RECORDS = 30


def records(half, codec):
    """Returns the partition and the value of each record to write. The values compress well."""
    return [(number % 3, f"{half} {codec} {number} {'.' * 200}".encode()) for number in range(RECORDS)]


def halves():
    """Yields each half's number and how many values are written by its end. Waits for the test in between."""
    yield 1, len(CODECS) * RECORDS
    print("halfway", flush=True)
    while not os.path.exists(GO_ON):
        time.sleep(0.02)
    yield 2, 2 * len(CODECS) * RECORDS


def show(value, seen):
    print("read", value.decode())
    seen.add(value)
