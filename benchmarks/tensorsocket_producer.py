"""TensorSocket's producer for a workload. It listens on every interface, so run it in a network namespace."""

import sys

from tensorsocket.heartbeat import HeartBeater
from tensorsocket.producer import TensorProducer

from contenders import WORKERS, torch_style
from workloads import WORKLOADS

HeartBeater.handle_heart_failure = lambda *_: None  # On busy cores it evicts live consumers, and stalls.
producer = TensorProducer(torch_style(WORKLOADS[sys.argv[1]](), WORKERS), rubber_band_pct=0.2)
while True:
    for _ in producer:
        pass
