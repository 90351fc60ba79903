"""Opens the listed datasets, and keeps those that a reload leaves as they were."""

import logging
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ringfeed_server.config.building import Builder, Vocabularies
from ringfeed_server.config.file import Flags
from ringfeed_server.config.listing import list_one
from ringfeed_server.config.specs import Spec
from ringfeed_server.isolation import Crash, isolated
from ringfeed_server.processes import limit_compute_threads
from ringfeed_server.terminal import passing_note
from ringfeed_shared.datasets.adapt import is_frozen
from ringfeed_shared.errors import DatasetChangedError, DatasetError, Error
from ringfeed_shared.protocol import Description
from ringfeed_shared.source import DatasetSource

log = logging.getLogger("ringfeed")


class _Opened(NamedTuple):
    spec: Spec
    vocabularies: Vocabularies  # The common ones that it uses.
    source: DatasetSource


class Shelf:
    def __init__(self) -> None:
        self._opened: dict[str, _Opened] = {}

    @property
    def sources(self) -> dict[str, DatasetSource]:
        return {name: opened.source for name, opened in self._opened.items()}

    def open(self, specs: Mapping[str, Spec], *, try_first: bool = False) -> dict[str, DatasetSource]:
        """All or nothing. With `try_first`, a new dataset must also give a sample."""
        opened: dict[str, _Opened] = {}
        common: Vocabularies = {}
        for name, spec in specs.items():
            earlier = self._opened.get(name)
            if earlier and earlier.spec == spec and _is_intact(earlier.source):
                common = earlier.vocabularies | common
                if earlier.vocabularies.items() <= common.items():
                    opened[name] = earlier
                    continue
            # At the start, a source that cannot be opened should print nothing but its error.
            log.log(logging.INFO if self._opened else logging.DEBUG, "Opening %r.", name)
            builder = Builder(common)
            with explaining(name):
                opened[name] = _Opened(spec, builder.used, builder.source(spec))
            common |= builder.used
            if try_first:
                describe_in_child(name, opened[name].source)
        self._opened = opened
        return self.sources


def open_one(flags: Flags) -> tuple[str, DatasetSource]:
    """The dataset of `inspect` or `bench`, just as `serve` would open it."""
    name, specs = list_one(flags)
    shelf, names = Shelf(), list(specs)
    source = shelf.open({name: specs[name]})[name]
    if getattr(source.dataset, "vocabulary", None):  # An earlier text may have the say.
        source = shelf.open({each: specs[each] for each in names[: names.index(name) + 1]})[name]
    return name, source


def _is_intact(source: DatasetSource) -> bool:
    """False for a built-in dataset whose first or last sample is in a file that has changed."""
    try:
        for index in (0, -1) if is_frozen(source.dataset) and len(source.dataset) else ():
            source.dataset[index]
    except Exception as error:
        return not isinstance(error, DatasetChangedError)
    return True


def describe_in_child(name: str, source: DatasetSource) -> Description:
    """Reading a sample may crash, or start threads, which a process that goes on to fork cannot afford."""

    def attempt() -> Description:
        limit_compute_threads()
        try:
            return source.describe()
        except Exception as error:
            return Description(0, "", problem=_one_line(error))

    with explaining(name):
        description = isolated(attempt)
        if isinstance(description, Crash):
            raise DatasetError(f"The process that read a sample {description.cause}.")
        if description.problem:
            raise DatasetError(description.problem)
        return description


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn any failure into one line. One from the user's code says where it was raised."""
    try:
        with passing_note(f"Opening {name!r}"):
            yield
    except (Exception, SystemExit) as error:
        raise DatasetError(f"Dataset {name!r}: {_one_line(error)}") from error


def _one_line(error: BaseException) -> str:
    libraries = ("<", *map(sysconfig.get_path, ("stdlib", "purelib")))
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(libraries)
        and not frame.f_globals.get("__name__", "").startswith(("ringfeed_server", "ringfeed_shared"))
    ]
    message = " ".join(str(error).split())
    if isinstance(error, Error) or (not places and isinstance(error, ValueError | TypeError)):
        return message
    return f"{type(error).__name__}: {message}" + (f" ({places[-1]})" if places else "")
