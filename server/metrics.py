"""The server's Prometheus metrics."""

import contextlib
import itertools
from collections.abc import Iterator

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from earmark.api.archive import Archive
from earmark.api.errors import EarmarkError
from earmark.api.limits import MAX_CALLS
from earmark.server.methods import POLICIES
from earmark.v1.convert import ERROR_STATUS_CODES

_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_STATUS_CODES = (
    *(grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL),
    *ERROR_STATUS_CODES.values(),
)


class Metrics(Collector):
    """Counters of calls, and gauges that are read from the index at each scrape."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.registry = registry = CollectorRegistry()
        self.calls = Counter(
            "earmark_calls", "Calls that have ended", ["method", "code"], registry=registry
        )
        self.call_seconds = Histogram(
            "earmark_call_seconds",
            "Call durations",
            ["method"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.active_calls = Gauge(
            "earmark_active_calls", "Calls in progress", ["kind"], registry=registry
        )
        self.added_seconds = Counter("earmark_added_seconds", "Audio indexed", registry=registry)
        self.failed_adds = Counter(
            "earmark_failed_adds", "Recordings that failed in a stream", registry=registry
        )
        # A labelled series doesn't exist until it is used, so its first increase would be unseen.
        for method, code in itertools.product(POLICIES, _STATUS_CODES):
            self.calls.labels(method, code.name)
        for load_class in MAX_CALLS:
            self.active_calls.labels(load_class)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        label_names = ["collection"]
        counts = GaugeMetricFamily(
            "earmark_recordings", "Recordings in the index", labels=label_names
        )
        durations = GaugeMetricFamily(
            "earmark_audio_seconds", "Their total length", labels=label_names
        )
        with contextlib.suppress(EarmarkError):  # A corrupt index must not hide other metrics.
            for collection in self._archive.list_collections():
                counts.add_metric([collection.name], collection.recordings)
                durations.add_metric([collection.name], collection.duration_seconds)
            yield from (counts, durations)
            disk_bytes = self._archive.stats().disk_bytes
            yield GaugeMetricFamily(
                "earmark_disk_bytes", "The disk_bytes of the index's files", disk_bytes
            )
