"""TextDataset: text files, tokenised once at the start."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.datasets.corpus import read_corpus, text_files
from ringfeed_shared.datasets.files import FileDataset, Paths, watching
from ringfeed_shared.datasets.spill import spill
from ringfeed_shared.datasets.tokenizer import Tokenizer
from ringfeed_shared.datasets.vocabulary import UNITS, Vocabulary
from ringfeed_shared.datasets.windows import WindowDataset
from ringfeed_shared.hashing import digest
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column
from ringfeed_shared.tensors import Array


class TextDataset(WindowDataset, FileDataset):
    """Windows of `seq_len` tokens over the text of a file, a folder, a glob or a list, end to end.

    `vocab` is a `Vocabulary`, the path of a saved one, a Hugging Face or tiktoken tokenizer, or "words"
    (also None) or "characters" to build one from this text. The other options are `TokenDataset`'s.
    """

    def __init__(
        self,
        path: Paths,
        vocab: Any,
        seq_len: int,
        *,
        encoding: str | None = None,
        stride: int | None = None,
        random_offset: bool = False,
        out_dtype: DTypeLike = "int64",
    ) -> None:
        self._configure(seq_len, stride, random_offset, out_dtype)
        self._texts = text_files(path)
        paths = [file.path for file in self._texts]
        if vocab is None or (isinstance(vocab, str) and vocab in UNITS):
            vocab = Vocabulary.from_file(paths, vocab or "words", encoding=encoding)
        elif isinstance(vocab, str | os.PathLike):
            vocab = Vocabulary.load(vocab)
        options = {
            "encoding": encoding,
            "stride": stride,
            "random_offset": random_offset,
            "out_dtype": out_dtype,
        }
        super().__init__(path=paths, vocab=vocab, seq_len=seq_len, **options)

        self.vocabulary = vocab if isinstance(vocab, Vocabulary) else None
        coder = vocab if isinstance(vocab, Vocabulary) else Tokenizer(vocab)
        counts = np.zeros(len(paths), np.int64)
        id_type = coder.id_type if isinstance(coder, Vocabulary) else np.uint32
        self._use([(spill(self._tokenise(coder, encoding, counts), id_type), None)])
        self._ends = np.cumsum(counts)
        self.metadata = {
            **self.metadata,
            "vocab_size": len(coder) if isinstance(coder, Vocabulary) else coder.size,
        }
        self._vocabulary_digest = digest(self.vocabulary.dumps().encode()) if self.vocabulary else ""

    def _tokenise(
        self, coder: Vocabulary | Tokenizer, encoding: str | None, counts: Indices
    ) -> Iterator[Array]:
        """The ids of the corpus, a piece at a time, counted by file in `counts`."""
        boundary = UNITS[coder.unit] if isinstance(coder, Vocabulary) else coder.boundary
        last_number, earlier = 0, ""
        for number, piece in read_corpus(self._texts, encoding, boundary, "Tokenising"):
            if isinstance(coder, Vocabulary):
                ids = coder.encode_array(piece)
            else:
                ids = coder.encode_after(earlier if number == last_number else "", piece)
            last_number, earlier = number, piece
            counts[number] += len(ids)
            yield ids

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        # The tokens are a copy, but one that a restart would no longer reproduce.
        first = self._rows(indices)
        bounds = [self._ends.searchsorted(token, "right") for token in (first, first + self.seq_len)]
        size = len(self._texts) + 1
        covering = np.cumsum(
            np.bincount(bounds[0], minlength=size) - np.bincount(bounds[1] + 1, minlength=size)
        )
        with watching([self._texts[number] for number in np.flatnonzero(covering)]):
            super().gather(indices, out)

    def locate(self, index: int) -> str | None:
        (token,) = self._rows(np.array([index]))
        return self._texts[int(self._ends.searchsorted(token, "right"))].path

    @property
    def fingerprint(self) -> str:
        return digest(super().fingerprint.encode(), self._vocabulary_digest.encode())
