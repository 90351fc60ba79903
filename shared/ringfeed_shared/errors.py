"""Every error that ringfeed raises itself, bad arguments aside."""


class Error(Exception):
    """The base of ringfeed's errors."""


class DatasetError(Error, ValueError):
    """A source cannot be read as the dataset that was asked for."""


class SourceNotFoundError(DatasetError, FileNotFoundError):
    """A source file or folder does not exist."""


class DatasetChangedError(Error):
    """The data differs from what a saved state, or a running pass, was made from."""


class CollationError(Error, ValueError):
    """Samples cannot be stacked into one batch."""


class SampleError(Error):
    """A sample failed, and its own exception could not be raised in the trainer."""


class WorkerCrashedError(Error, RuntimeError):
    """A worker process died every time that it made a sample."""


class BatchTimeoutError(Error, TimeoutError):
    """No batch came within the loader's `timeout`."""


class DaemonError(Error, ConnectionError):
    """The daemon cannot be started or reached, or it ended the connection."""


class UnknownDatasetError(Error, LookupError):
    """The daemon serves no dataset of that name."""


class MemoryBudgetError(Error):
    """The ring's memory budget has no room for a trainer or a batch."""


class ProtocolError(Error):
    """A message is malformed, too large, out of turn or of another version."""


class ShardingError(Error, ValueError):
    """The ranks of a job cannot be kept in step."""


class StateError(Error, ValueError):
    """A saved state cannot be used, or would be discarded unused."""


class ClosedError(Error, RuntimeError):
    """The loader was closed, or belongs to another process."""


def by_name(name: str) -> type[Error]:
    """The class for an error name from the wire."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, Error) else Error
