"""A real Kafka-compatible cluster for a test, with faults on demand."""

from floodmark.cluster import Cluster, FloodmarkError

__all__ = ["Cluster", "FloodmarkError"]
