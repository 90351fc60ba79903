"""Tokenizers of Hugging Face and tiktoken, applied to a text in pieces as they would be to the whole."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ringfeed_shared.errors import DatasetError
from ringfeed_shared.tensors import Array

_CONTEXT_CHARACTERS = 256


class Tokenizer:
    """Adds no special token, and gives one that is spelled out in the text its id."""

    # Before a lone space, where a new token starts. Chinese and Japanese have none, so there, at a new line.
    boundary = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=[\u3040-\u9fff])")

    def __init__(self, tokenizer: Any) -> None:
        self._encode: Callable[[str], list[int]]
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if hasattr(backend, "no_truncation"):
            backend = copy.deepcopy(backend)  # The user's may be set to truncate or pad, and stays so.
            backend.no_truncation()
            backend.no_padding()
            self._encode = lambda text: backend.encode(text, add_special_tokens=False).ids
            self.size: int = backend.get_vocab_size()
        elif hasattr(tokenizer, "n_vocab"):
            self._encode, self.size = partial(tokenizer.encode, allowed_special="all"), tokenizer.n_vocab
        elif hasattr(tokenizer, "convert_ids_to_tokens"):
            self._encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
            self.size = len(tokenizer)
        else:
            raise TypeError(
                'vocab must be a Vocabulary, the path of a saved one, "words", "characters", or a Hugging Face '
                f"or tiktoken tokenizer, not {type(tokenizer).__name__}."
            )

    def encode_after(self, earlier: str, piece: str) -> Array:
        """The ids of `piece`, which follows `earlier`. Many tokenizers treat the start of a text specially."""
        context = earlier[-_CONTEXT_CHARACTERS:]
        known, ids = self._encode(context) if context else [], self._encode(context + piece)
        if ids[: len(known)] != known:
            raise DatasetError(
                f"The tokenizer joins text across {context[-20:]!r} and {piece[:20]!r}, so it cannot be applied "
                "a piece at a time. Save its tokens to a file, and use TokenDataset."
            )
        return np.array(ids[len(known) :], np.uint32)
