"""Vocabulary: words, or characters, and their ids."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ringfeed_shared.datasets.corpus import read_corpus, text_files
from ringfeed_shared.datasets.files import PathLike, Paths, SourceFile, absolute
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.tensors import Array

PAD, UNK = "<pad>", "<unk>"
UNITS = {"words": re.compile(r"\s"), "characters": re.compile("")}  # Where a text may be cut.

_FORMAT, _VERSION = "ringfeed-vocabulary", 1


def _check_unit(unit: str) -> None:
    if unit not in tuple(UNITS):
        raise ValueError(f'unit must be "words" or "characters", not {unit!r}.')


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Vocabulary:
    """`words`, with ids in that order. They include `<pad>` and `<unk>`."""

    def __init__(self, words: Iterable[str], unit: str = "words") -> None:
        _check_unit(unit)
        self.unit = unit
        self.id_to_word = tuple(words)
        if not all(isinstance(word, str) for word in self.id_to_word):
            raise ValueError("A vocabulary holds only strings.")
        self._ids = {word: number for number, word in enumerate(self.id_to_word)}
        if len(self._ids) != len(self.id_to_word):
            raise ValueError(f"The vocabulary repeats {Counter(self.id_to_word).most_common(1)[0][0]!r}.")
        if PAD not in self._ids or UNK not in self._ids:
            raise ValueError(f"A vocabulary must include {PAD} and {UNK}.")
        self.pad_id, self.unk_id = self._ids[PAD], self._ids[UNK]
        self.id_type: np.dtype[Any] = np.min_scalar_type(len(self) - 1)

    @classmethod
    def from_corpus(cls, text: str, unit: str = "words") -> Self:
        """The distinct words, or characters, of `text`, with `<pad>` and `<unk>`, sorted by code point."""
        return cls._from_pieces([text], unit)

    @classmethod
    def from_file(cls, path: Paths, unit: str = "words", *, encoding: str | None = None) -> Self:
        """As `from_corpus`, for text files of any size."""
        _check_unit(unit)
        pieces = read_corpus(text_files(path), encoding, UNITS[unit], "Building the vocabulary")
        return cls._from_pieces((piece for _, piece in pieces), unit)

    @classmethod
    def _from_pieces(cls, pieces: Iterable[str], unit: str) -> Self:
        found = {PAD, UNK}
        for piece in pieces:
            if unit == "words":
                found.update(piece.split())
            else:
                found.update(map(chr, np.flatnonzero(np.bincount(_code_points(piece))).tolist()))
        return cls(sorted(found), unit)

    @property
    def word_to_id(self) -> Mapping[str, int]:
        return MappingProxyType(self._ids)

    def __len__(self) -> int:
        return len(self.id_to_word)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return (self.unit, self.id_to_word) == (other.unit, other.id_to_word)

    def __hash__(self) -> int:
        return hash((self.unit, self.id_to_word))

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} {self.unit}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.id_to_word, self.unit)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. What the vocabulary lacks becomes `<unk>`."""
        ids: list[int] = self.encode_array(text).tolist()
        return ids

    def encode_array(self, text: str) -> Array:
        """As `encode`, in an array of `id_type`."""
        if self.unit == "characters":
            return self._id_by_code_point.take(_code_points(text), mode="clip")
        words = text.split()
        return np.fromiter(map(self._ids.get, words, repeat(self.unk_id)), self.id_type, len(words))

    @cached_property
    def _id_by_code_point(self) -> Array:
        """Its last entry is `<unk>`, which every higher code point is clipped to."""
        known = {ord(word): number for word, number in self._ids.items() if len(word) == 1}
        table = np.full(max(known, default=0) + 2, self.unk_id, self.id_type)
        table[list(known)] = list(known.values())
        return table

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text of `ids`, a list, an array or a tensor. Words are joined by single spaces."""
        numbers = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if outside := [number for number in numbers if not 0 <= number < len(self)]:
            raise ValueError(f"The id {outside[0]} is not in a vocabulary of {len(self):,} {self.unit}.")
        return (" " if self.unit == "words" else "").join(self.id_to_word[number] for number in numbers)

    def dumps(self) -> str:
        """The saved format: JSON in ASCII. Fingerprints include it."""
        return json.dumps(
            {"format": _FORMAT, "version": _VERSION, "unit": self.unit, "words": self.id_to_word}
        )

    @classmethod
    def loads(cls, saved: str | bytes, name: str = "The text") -> Self:
        try:
            record = json.loads(saved)
            if not isinstance(record, dict) or record.get("format") != _FORMAT:
                raise ValueError("it was not written by Vocabulary.save")
            if record.get("version") != _VERSION:
                raise ValueError(
                    f"it has version {record.get('version')!r}, and this ringfeed reads {_VERSION}"
                )
            if not isinstance(record.get("words"), list):
                raise ValueError("it has no list of words")
            return cls(record["words"], record.get("unit", ""))
        except ValueError as error:
            raise DatasetError(
                f"{name} cannot be loaded as a vocabulary: {str(error).rstrip('.')}."
            ) from None

    def save(self, path: PathLike) -> None:
        Path(absolute(path)).write_text(self.dumps() + "\n", encoding="ascii")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        file = SourceFile(path)
        with file.open() as stream:
            return cls.loads(stream.read(), file.path)
