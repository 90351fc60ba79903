"""Prometheus metrics. Each scrape asks the daemon for its status, as `ringfeed status` does."""

import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ringfeed_server.terminal import plain
from ringfeed_shared.connection import fetch_status
from ringfeed_shared.errors import DaemonError
from ringfeed_shared.extras import require

_TIMEOUT_SECONDS = 10

# By name: the key in the status, and the help. A name that ends in `_total` is a counter.
_WORKERS = {
    "workers": ("count", "Workers that one dataset may keep busy."),
    "workers_busy": ("busy", "Workers with a job in hand."),
    "worker_busy_seconds_total": ("busy_s", "Time spent making runs."),
    "worker_deaths_total": ("deaths", "Workers that died with a job in hand."),
    "runs_total": ("runs", "Runs of samples made."),
    "made_bytes_total": ("bytes", "Bytes written to the ring."),
}
_RING = {
    "ring_budget_bytes": ("budget", "The most memory that the ring may take."),
    "ring_used_bytes": ("used", "Memory that the ring has taken."),
    "ring_kept_bytes": ("kept", "Memory of runs kept for trainers that are behind."),
}
_DATASETS = {"dataset_samples": ("samples", "The dataset's length.")}
_TRAINERS = {
    "trainer_samples_total": ("samples", "Samples delivered."),
    "trainer_wait_seconds_total": ("waited_s", "Time spent waiting for a batch."),
    "trainer_elapsed_seconds_total": ("elapsed_s", "Time spent within passes, waiting included."),
    "trainer_wait_ratio": ("wait_share", "The share of the last few seconds spent waiting."),
    "trainer_epoch": ("epoch", "The epoch being read."),
    "trainer_step": ("step", "Batches delivered in this pass."),
    "trainer_steps": ("steps", "Batches in this pass."),
    "trainer_held_bytes": ("held", "Ring memory charged to the trainer."),
}
_TRAINER_LABELS = {"trainer": "name", "id": "id", "dataset": "dataset"}


class _Collector:
    def __init__(self, address: Path) -> None:
        self._address = address
        self._core = require("prometheus_client.core", "metrics")

    def collect(self) -> Iterator[Any]:
        status = fetch_status(self._address, _TIMEOUT_SECONDS)
        counter, gauge = self._core.CounterMetricFamily, self._core.GaugeMetricFamily
        yield gauge("ringfeed_trainers", "Trainers attached.", value=len(status["trainers"]))
        for metrics, rows, labels in (
            (_WORKERS, [status["workers"]], {}),
            (_RING, [status["ring"]], {}),
            (_DATASETS, status["datasets"], {"dataset": "name"}),
            (_TRAINERS, status["trainers"], _TRAINER_LABELS),
        ):
            for name, (key, meaning) in metrics.items():
                kind = counter if name.endswith("_total") else gauge
                family = kind(f"ringfeed_{name}", meaning, labels=list(labels))
                for row in rows:
                    if row[key] is not None:
                        family.add_metric([plain(row[label]) for label in labels.values()], row[key])
                yield family


class _Handler(WSGIRequestHandler):
    timeout = _TIMEOUT_SECONDS

    def log_message(self, *_: Any) -> None:
        """A scrape is no event."""


class MetricsServer(ThreadingMixIn, WSGIServer):
    """Binds at once, so that a port in use is reported before any data is loaded. No thread runs until `start`."""

    daemon_threads = True

    def __init__(self, host: str, port: int, address: Path) -> None:
        prometheus = require("prometheus_client", "metrics")
        registry = prometheus.CollectorRegistry()
        registry.register(_Collector(address))
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise DaemonError(f"Cannot serve metrics on {host} port {port}: {error.strerror}.") from None
        self.set_app(prometheus.make_wsgi_app(registry))

    def server_bind(self) -> None:
        """The inherited one looks up the host's name, which is slow where there is no network."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = "ringfeed", self.server_address[1]
        self.setup_environ()

    def start(self) -> None:
        """Call it in the event loop's process, which never forks."""
        threading.Thread(target=self._serve, name="ringfeed-metrics", daemon=True).start()

    def handle_error(self, *_: Any) -> None:
        """A scraper that hangs up or falls silent is no fault of the daemon's."""

    def _serve(self) -> None:
        while True:  # Not serve_forever, which wakes twice a second.
            self.handle_request()
