"""NpyDataset: fields stored in `.npy` and `.npz` files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ringfeed_shared.arguments import optional_names
from ringfeed_shared.datasets.base import is_within
from ringfeed_shared.datasets.casting import DTypes
from ringfeed_shared.datasets.files import FileDataset, Paths, SourceFile, as_folder, folder_files, list_files
from ringfeed_shared.datasets.npyfile import in_row_order, load_npy, npz_members
from ringfeed_shared.datasets.stored import Part, StoredDataset
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.tensors import Array

SUFFIXES = (".npy", ".npz")
_NUMBERED = re.compile(r"(?:(?P<series>.*?)[-_.])?(?P<number>[0-9]+)(?:-of-(?P<total>[0-9]+))?")


class _Entry(NamedTuple):
    """One array of a file."""

    file: SourceFile
    load: Callable[[], Array]
    name: str  # Its field, if it is not a shard.
    sharded_name: str  # Its field, if it is one.
    series: str  # What the files of one set of shards have in common.
    number: int | None
    total: int | None


class NpyDataset(StoredDataset, FileDataset):
    """A sample is a dict with one row of each array, by file stem or member name.

    `path` is an `.npy`, an `.npz`, a folder, a glob, a list of these, or a dict that gives each field its
    files. Numbered files, such as `x_000.npy` and `x_001.npy`, are the shards of one field.
    `fields` picks some of the fields, and `dtype` casts them.
    """

    def __init__(
        self, path: Paths | Mapping[str, Paths], dtype: DTypes = None, *, fields: Sequence[str] | None = None
    ) -> None:
        fields = optional_names("fields", fields)
        files: list[str] | dict[str, list[str]]
        if isinstance(path, Mapping):
            if not path:
                raise DatasetError("NpyDataset needs at least one field.")
            files = {name: list_files(paths, (".npy",)) for name, paths in path.items()}
            entries = {name: _only_arrays(paths) for name, paths in files.items()}
        else:
            files = array_files(path)
            entries = _by_field([entry for file in files for entry in _entries(file)], fields)
        super().__init__(path=files, dtype=dtype, fields=fields)
        self._use(_load(entries, fields), dtype)


def _load(entries: Mapping[str, list[_Entry]], fields: Sequence[str] | None) -> dict[str, list[Part]]:
    """The parts of each of `fields`. An array that none of them names is never opened."""
    is_alone = len(entries) == 1  # Then the members of a structured array need no prefix.
    parts: dict[str, list[Part]] = defaultdict(list)
    for name, shards in entries.items():
        if is_alone or fields is None or any(is_within(field, name) for field in fields):
            for entry in shards:
                array = in_row_order(entry.load(), entry.file)
                for member, rows in _members(array, "" if is_alone and array.dtype.names else name):
                    parts[member].append(Part(rows, entry.file))
    if fields is None:
        return parts
    chosen: dict[str, list[Part]] = {}
    for field in fields:
        names = [field] if field in parts else [name for name in parts if is_within(name, field)]
        if not names:
            raise DatasetError(
                f"There is no field {field!r}. The fields are {list(parts if is_alone else entries)}."
            )
        chosen |= {name: parts[name] for name in names}
    return chosen


def _only_arrays(paths: list[str]) -> list[_Entry]:
    """The one array of each file. The members of an archive are different fields, not shards of one."""
    entries = []
    for path in paths:
        entry, *others = _entries(path)
        if others:
            raise DatasetError(f"{path} holds several arrays. Open it by its path, and choose with fields=.")
        entries.append(entry)
    return entries


def array_files(path: Paths) -> list[str]:
    """As `list_files`, but a folder also gives those of its subfolders that hold one field's shards."""
    if folder := as_folder(path):
        inner = [
            folder_files(str(child), (".npy",))
            for child in sorted(Path(folder).glob("[!._]*/"))
            if child.is_dir()
        ]
        shards = [file for files in inner if all(Path(f).stem.isdecimal() for f in files) for file in files]
        if shards:
            return folder_files(folder, SUFFIXES) + shards
    return list_files(path, SUFFIXES)


def _entries(path: str) -> Iterator[_Entry]:
    file, stem = SourceFile(path), Path(path).stem
    series, number, total = stem, None, None
    if match := _NUMBERED.fullmatch(stem):
        series, number = match["series"] or Path(path).parent.name, int(match["number"])
        total = int(match["total"]) if match["total"] else None
    if path.lower().endswith(".npz"):
        for member, load in npz_members(file).items():
            yield _Entry(file, cache(load), member, member, series, number, total)
    else:
        name = series if stem.isdecimal() else stem
        yield _Entry(file, cache(partial(load_npy, file)), name, series, series, number, total)


def _by_field(entries: list[_Entry], fields: Sequence[str] | None) -> dict[str, list[_Entry]]:
    sharded: dict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        sharded[entry.sharded_name].append(entry)
    apart = {entry.name: [entry] for entry in entries}
    if len(apart) == len(entries) and _are_fields(sharded, apart, fields):
        return apart
    numbers: dict[int, list[_Entry]] = {}
    for name, shards in sharded.items():
        _check_shards(name, shards, numbers.setdefault(len(shards), shards))
    return sharded


def _are_fields(
    sharded: Mapping[str, list[_Entry]], apart: Mapping[str, list[_Entry]], fields: Sequence[str] | None
) -> bool:
    """Whether numbered files are fields, as `view_1` and `view_2` are beside a `label` of their length."""
    if any(entry.total for (entry,) in apart.values()):
        return False
    if len(sharded) == len(apart):
        return True
    if fields is not None:
        return all(name in apart for name in fields)
    has_single = any(len(shards) == 1 and shards[0].number is None for shards in sharded.values())
    return has_single and len({entry.load().shape[:1] for (entry,) in apart.values()}) == 1


def _check_shards(name: str, shards: list[_Entry], peer: list[_Entry]) -> None:
    """`peer` is the first field with as many shards."""
    first = shards[0]
    if first.total not in (None, len(shards)):
        raise DatasetError(f"{first.file.path} is one of {first.total} shards, but there are {len(shards)}.")
    for n, (entry, other) in enumerate(zip(shards, peer, strict=True)):
        if n and (entry.series != first.series or None in (entry.number, first.number)):
            raise DatasetError(
                f"{first.file.path} and {entry.file.path} both hold {name!r}, and are not numbered as shards. "
                "Name one of them."
            )
        if len(shards) > 1 and entry.number != other.number:
            raise DatasetError(
                f"A shard is missing: {entry.file.path} would be paired with {other.file.path}."
            )


def _members(array: Array, name: str) -> Iterator[tuple[str, Array]]:
    """The array itself or, if its dtype is structured, each of its members."""
    if array.dtype.names is None:
        yield name, array
    for member in array.dtype.names or ():
        yield from _members(array[member], f"{name}.{member}" if name else member)
