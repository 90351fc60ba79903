"""TensorSocket's producer for a workload. It listens on every interface, so run it in a network namespace."""

import sys
import time

from tensorsocket.heartbeat import HeartBeater
from tensorsocket.producer import TensorProducer

from contenders import WORKERS, torch_style
from workloads import WORKLOADS

HeartBeater.handle_heart_failure = lambda *_: None  # On busy cores it evicts live consumers, and stalls.
# Its CPU path sends every batch of a group with each of them, so the group is as small as works.
producer = TensorProducer(
    torch_style(WORKLOADS[sys.argv[1]](), WORKERS), rubber_band_pct=0.2, producer_batch_size=2
)
while len(producer.hb.consumers) < int(sys.argv[2]):  # A consumer that comes late stalls the others.
    time.sleep(0.05)
while True:
    for _ in producer:
        pass
