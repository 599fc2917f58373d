"""The server's Prometheus metrics, and its log of verdicts."""

import json
import sys
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from saco.moderation.moderator import Outcome
from saco.serving.logs import BackgroundWriter

LATENCY_BUCKET_SECONDS = (*Histogram.DEFAULT_BUCKETS[:-1], 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 1200, 1800, 3600)


class ServerMetrics:
    """`log_prompts` adds the text of non-sensitive prompts to the log."""

    def __init__(self, log_prompts: bool) -> None:
        self._log_prompts = log_prompts
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_count = Counter("saco_requests", "Image requests, by HTTP status.", ["status"], registry=registry)
        self.request_seconds = Histogram(
            "saco_request_seconds", "Latency of accepted requests.", buckets=LATENCY_BUCKET_SECONDS, registry=registry
        )
        self.queue_length = Gauge("saco_queued_images", "Images in the queue.", registry=registry)
        self.batch_size = Histogram(
            "saco_batch_images", "Images per batch.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self._image_count = Counter("saco_images", "Images, by outcome.", ["status", "flagged"], registry=registry)
        self._dropped_line_count = Counter(
            "saco_dropped_log_lines", "Verdicts dropped because the log's buffer was full.", registry=registry
        )
        self.verdict_log = BackgroundWriter(lambda: sys.stdout)

    def record_outcome(self, request_id: str, outcome: Outcome) -> None:
        """Count one image, and queue its verdict for standard output as a line of JSON."""
        fields = {"time": round(time.time(), 3), "request": request_id, **outcome.to_dict(self._log_prompts)}
        self._image_count.labels(outcome.status, str(fields["flagged"]).lower()).inc()
        if not self.verdict_log.write_line(json.dumps(fields)):
            self._dropped_line_count.inc()
