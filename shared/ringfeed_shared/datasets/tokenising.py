"""From text files to one flat array of ids, in memory that does not grow with the text."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.datasets.corpus import read_corpus
from ringfeed_shared.datasets.files import SourceFile
from ringfeed_shared.datasets.spill import spill
from ringfeed_shared.datasets.tokenizer import Tokenizer
from ringfeed_shared.datasets.vocabulary import PAD, UNITS, UNK, Vocabulary
from ringfeed_shared.permutation import Indices
from ringfeed_shared.tensors import Array

Encode = Callable[[str, str], Array]  # Called with the piece before, if it is of the same file, and a piece.

_BLOCK = 2**18  # Ids that are renumbered at a time.


class Tokenised(NamedTuple):
    ids: Array
    starts: Indices  # Where each file's ids start, and where the last one's end.
    vocab_size: int
    vocabulary: Vocabulary | None = None


def tokenise(files: Sequence[SourceFile], vocab: Any, encoding: str | None) -> Tokenised:
    """`vocab` is a `Vocabulary`, a tokenizer, or the unit of a vocabulary to build."""
    if vocab == "words":
        return _with_own_words(files, encoding)
    if vocab == "characters":
        vocab = Vocabulary.from_file([file.path for file in files], vocab, encoding=encoding)
    if isinstance(vocab, Vocabulary):
        ids, starts = _encoded(
            files, encoding, UNITS[vocab.unit], lambda _, piece: vocab.encode_array(piece), vocab.id_type
        )
        return Tokenised(ids, starts, len(vocab), vocab)
    tokenizer = Tokenizer(vocab)
    ids, starts = _encoded(files, encoding, tokenizer.boundary, tokenizer.encode_after, np.uint32)
    return Tokenised(ids, starts, tokenizer.size)


def _with_own_words(files: Sequence[SourceFile], encoding: str | None) -> Tokenised:
    """Splitting and hashing words is the whole cost, so it is done once: ids are sorted afterwards."""
    first_seen: dict[str, int] = defaultdict(count().__next__)

    def encode(_: str, piece: str) -> Array:
        words = piece.split()
        return np.fromiter(map(first_seen.__getitem__, words), np.uint32, len(words))

    unsorted, starts = _encoded(files, encoding, UNITS["words"], encode, np.uint32)
    vocabulary = Vocabulary(sorted({PAD, UNK, *first_seen}))
    sorted_ids = vocabulary.encode_array(" ".join(first_seen))
    blocks = (sorted_ids.take(unsorted[start : start + _BLOCK]) for start in range(0, len(unsorted), _BLOCK))
    return Tokenised(spill(blocks, vocabulary.id_type), starts, len(vocabulary), vocabulary)


def _encoded(
    files: Sequence[SourceFile],
    encoding: str | None,
    boundary: re.Pattern[str],
    encode: Encode,
    id_type: DTypeLike,
) -> tuple[Array, Indices]:
    counts = [0] * len(files)

    def blocks() -> Iterator[Array]:
        last_number, earlier = 0, ""
        for number, piece in read_corpus(files, encoding, boundary, "Tokenising"):
            ids = encode(earlier if number == last_number else "", piece)
            last_number, earlier = number, piece
            counts[number] += len(ids)
            yield ids

    ids = spill(blocks(), id_type)
    return ids, np.cumsum([0, *counts])
