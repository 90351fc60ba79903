"""Opens the listed datasets, and keeps those that a reload leaves as they were."""

import logging
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ringfeed_server.config.building import build_source
from ringfeed_server.config.file import Flags
from ringfeed_server.config.listing import list_one
from ringfeed_server.config.specs import Spec
from ringfeed_server.processes import describe_exit, fork, limit_compute_threads
from ringfeed_shared.datasets.adapt import is_frozen
from ringfeed_shared.datasets.vocabulary import UNITS, Vocabulary
from ringfeed_shared.errors import DatasetChangedError, DatasetError, Error
from ringfeed_shared.protocol import Description
from ringfeed_shared.source import DatasetSource

log = logging.getLogger("ringfeed")


class _Opened(NamedTuple):
    spec: Spec
    vocabularies: dict[str, Vocabulary]  # The common ones that it uses, by unit.
    source: DatasetSource


class Shelf:
    """Text with no saved vocabulary takes the one built from the first such text, so that ids agree."""

    def __init__(self) -> None:
        self._opened: dict[str, _Opened] = {}

    @property
    def sources(self) -> dict[str, DatasetSource]:
        return {name: opened.source for name, opened in self._opened.items()}

    def open(self, specs: Mapping[str, Spec], *, try_first: bool = False) -> dict[str, DatasetSource]:
        """All or nothing. With `try_first`, a new dataset must also give a sample."""
        opened: dict[str, _Opened] = {}
        common: dict[str, Vocabulary] = {}
        for name, spec in specs.items():
            earlier = self._opened.get(name)
            if earlier and earlier.spec == spec and _is_intact(earlier.source):
                common = earlier.vocabularies | common
                if earlier.vocabularies.items() <= common.items():
                    opened[name] = earlier
                    continue
            log.info("Opening %r.", name)
            with explaining(name):
                texts = _first_texts([spec])
                used = {unit: common.get(unit) or _vocabulary_of(text, unit) for unit, text in texts.items()}
                opened[name] = _Opened(spec, used, build_source(spec, used))
            common |= used
            if try_first:
                try_in_child(name, opened[name].source)
        self._opened = opened
        return self.sources


def open_one(flags: Flags) -> tuple[str, DatasetSource]:
    """The dataset of `inspect` or `bench`, just as `serve` would open it."""
    name, specs = list_one(flags)
    with explaining(name):
        texts = _first_texts(specs.values())
        used = {unit: _vocabulary_of(texts[unit], unit) for unit in _first_texts([specs[name]])}
        return name, build_source(specs[name], used)


def _first_texts(specs: Iterable[Spec]) -> dict[str, Spec]:
    """For each unit, the first text whose vocabulary is to be built."""
    found: dict[str, Spec] = {}
    for spec in specs:
        found = _first_texts(spec.parts) | found
        if spec.type == "text" and spec.options["vocab"] in UNITS:
            found.setdefault(spec.options["vocab"], spec)
    return found


def _vocabulary_of(text: Spec, unit: str) -> Vocabulary:
    return Vocabulary.from_file(text.options["path"], unit, encoding=text.options.get("encoding"))


def _is_intact(source: DatasetSource) -> bool:
    """False for a built-in dataset whose first or last sample is in a file that has changed."""
    try:
        for index in (0, -1) if is_frozen(source.dataset) and len(source.dataset) else ():
            source.dataset[index]
    except Exception as error:
        return not isinstance(error, DatasetChangedError)
    return True


def description_of(name: str, source: DatasetSource) -> Description:
    with explaining(name):
        description = source.describe()
        if description.problem:
            raise DatasetError(description.problem)
    return description


def try_in_child(name: str, source: DatasetSource) -> None:
    """Reading a sample may crash or start threads, which a process that goes on to fork cannot afford."""
    with open(os.memfd_create("ringfeed-trial"), "w+", errors="backslashreplace") as problem:

        def attempt() -> None:
            limit_compute_threads()
            try:
                description_of(name, source)
            except Error as error:
                print(error, end="", file=problem, flush=True)

        _, status = os.waitpid(fork("ringfeed-trial", attempt, dies_with_parent=True), 0)
        problem.seek(0)
        if status:
            raise DatasetError(f"Dataset {name!r}: The process that read a sample {describe_exit(status)}.")
        if message := problem.read():
            raise DatasetError(message)


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn any failure into one line. One from the user's code says where it was raised."""
    try:
        yield
    except Exception as error:
        raise DatasetError(f"Dataset {name!r}: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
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
