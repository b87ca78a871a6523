"""What the three Python programs share. tour.rs says what each must do."""

import os
import sys
import time

SERVERS, GO_ON, PROTOCOL = sys.argv[1:]
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
RECORDS = 30


def records(half, codec):
    """Each partition with a value that compresses well."""
    return [(number % 3, f"{half} {codec} {number} {'.' * 200}".encode()) for number in range(RECORDS)]


def halves():
    """Yields each half, and how many values will have been written by its end."""
    yield 1, len(CODECS) * RECORDS
    print("halfway", flush=True)
    while not os.path.exists(GO_ON):
        time.sleep(0.02)
    yield 2, 2 * len(CODECS) * RECORDS


def show(value, seen):
    print("read", value.decode())
    seen.add(value)
