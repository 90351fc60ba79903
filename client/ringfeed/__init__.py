"""ringfeed: batches from shared memory, in an exact order, for one trainer or many."""

from ringfeed._api import DataLoader, connect
from ringfeed._loader import Loader
from ringfeed_shared.datasets.arrays import ArrayDataset
from ringfeed_shared.datasets.cache import Cache
from ringfeed_shared.datasets.compose import Concat, Mix, Subset, random_split
from ringfeed_shared.datasets.images import ImageFolder
from ringfeed_shared.datasets.npy import NpyDataset
from ringfeed_shared.datasets.parquet import ParquetDataset
from ringfeed_shared.datasets.puzzles import PuzzleDataset
from ringfeed_shared.datasets.text import TextDataset
from ringfeed_shared.datasets.tokens import TokenDataset
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.datasets.vocabulary import Vocabulary
from ringfeed_shared.errors import (
    BatchTimeoutError,
    ClosedError,
    CollationError,
    DaemonError,
    DatasetChangedError,
    DatasetError,
    Error,
    MemoryBudgetError,
    ProtocolError,
    SampleError,
    ShardingError,
    SourceNotFoundError,
    StateError,
    UnknownDatasetError,
    WorkerCrashedError,
)
from ringfeed_shared.padding import Pad
from ringfeed_shared.seeding import rng

__version__ = "0.1.0"

__all__ = [
    "ArrayDataset",
    "BatchTimeoutError",
    "Cache",
    "ClosedError",
    "CollationError",
    "Concat",
    "DaemonError",
    "DataLoader",
    "DatasetChangedError",
    "DatasetError",
    "Error",
    "ImageFolder",
    "Loader",
    "Map",
    "MemoryBudgetError",
    "Mix",
    "NpyDataset",
    "Pad",
    "ParquetDataset",
    "ProtocolError",
    "PuzzleDataset",
    "SampleError",
    "ShardingError",
    "SourceNotFoundError",
    "StateError",
    "Subset",
    "TextDataset",
    "TokenDataset",
    "UnknownDatasetError",
    "Vocabulary",
    "WorkerCrashedError",
    "connect",
    "random_split",
    "rng",
]
