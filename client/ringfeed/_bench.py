"""The trainer of `ringfeed bench`. Its arguments are the batch size and the seconds to measure for."""

import json
import sys

from ringfeed._api import connect
from ringfeed_shared.timing import batches_per_second

if __name__ == "__main__":
    with connect("bench", int(sys.argv[1]), shuffle=True, seed=0, drop_last=True, shard=False) as loader:
        print(json.dumps({"batches_per_second": batches_per_second(loader.forever(), float(sys.argv[2]))}))
