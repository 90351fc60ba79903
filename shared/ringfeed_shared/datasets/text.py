"""TextDataset: text files, tokenised once at the start."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.datasets.corpus import text_files
from ringfeed_shared.datasets.files import FileDataset, Paths, SourceFile, watching
from ringfeed_shared.datasets.intervals import interval_of
from ringfeed_shared.datasets.tokenising import tokenise
from ringfeed_shared.datasets.vocabulary import UNITS, Vocabulary
from ringfeed_shared.datasets.windows import WindowDataset
from ringfeed_shared.hashing import digest
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column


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
        if isinstance(vocab, str | os.PathLike) and vocab not in UNITS:
            vocab = Vocabulary.load(vocab)
        tokenised = tokenise(self._texts, "words" if vocab is None else vocab, encoding)
        self.vocabulary, self._starts = tokenised.vocabulary, tokenised.starts
        super().__init__(
            path=[file.path for file in self._texts],
            vocab=self.vocabulary or vocab,
            seq_len=seq_len,
            encoding=encoding,
            stride=stride,
            random_offset=random_offset,
            out_dtype=out_dtype,
        )
        self._use([(tokenised.ids, None)])
        self.metadata = {**self.metadata, "vocab_size": tokenised.vocab_size}
        self._vocabulary_digest = digest(self.vocabulary.dumps().encode()) if self.vocabulary else ""

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        # The tokens are a copy, but one that a restart would no longer reproduce.
        with watching(self._texts_of(indices)):
            super().gather(indices, out)

    def _texts_of(self, indices: Indices) -> list[SourceFile]:
        """The files that these windows reach into. One window may span several."""
        if len(self._texts) == 1:
            return self._texts
        tokens, size = self._rows(indices), len(self._starts)
        entering = np.bincount(interval_of(self._starts, tokens), minlength=size)
        leaving = np.bincount(interval_of(self._starts, tokens + self.seq_len) + 1, minlength=size)
        return [self._texts[number] for number in np.flatnonzero(np.cumsum(entering - leaving))]

    def locate(self, index: int) -> str | None:
        return self._texts_of(np.array([index]))[0].path

    @property
    def fingerprint(self) -> str:
        return digest(super().fingerprint.encode(), self._vocabulary_digest.encode())
