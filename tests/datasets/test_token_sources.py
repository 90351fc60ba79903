import pickle
import struct

import numpy as np
import pytest
import tokenizers

from ringfeed import DatasetError, TextDataset, TokenDataset
from ringfeed_shared.seeding import seeded

TOKENS = np.arange(101, dtype="<u2")
TEXT = "".join(f"café {n % 97} word{n % 13}.\n" for n in range(15_000))


def everything(dataset):
    return dataset.read(np.arange(len(dataset))).batch()


def test_every_token_format_gives_the_same_windows(tmp_path):
    TOKENS.tofile(tmp_path / "bare.bin")
    TOKENS.tofile(tmp_path / "megatron.bin")
    index = struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 8, 1, 2, 101, 0, 0, 1)
    (tmp_path / "megatron.idx").write_bytes(index)
    (tmp_path / "llmc.bin").write_bytes(struct.pack("<3i1012x", 20240520, 1, 101) + TOKENS.tobytes())
    np.save(tmp_path / "numpy.npy", TOKENS.astype(">u2"))
    batch = everything(pickle.loads(pickle.dumps(TokenDataset(tmp_path, 10, "uint16"))))
    assert batch["inputs"].ravel().tolist() == list(range(100)) * 4
    assert (batch["targets"] == batch["inputs"] + 1).all()


def test_random_offsets_move_and_stay_in_the_file(tmp_path):
    np.save(tmp_path / "t.npy", TOKENS)
    dataset, ends = TokenDataset(tmp_path, 10, random_offset=True), set()
    for epoch in range(200):
        with seeded(0, epoch):
            ends.add(dataset[-1]["targets"][-1])
    assert ends == set(range(90, 101))


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_text_with_a_bom_and_crlf_reads_as_clean_text(tmp_path, unit):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    dataset = TextDataset(tmp_path, unit, 1)
    assert everything(dataset)["inputs"].ravel().tolist() == dataset.vocabulary.encode(TEXT)[:-1]
    (tmp_path / "a.txt").write_text(TEXT, "cp1252")
    with pytest.raises(DatasetError, match="encoding="):
        TextDataset(tmp_path, unit, 1)


@pytest.mark.parametrize("kind", [tokenizers.ByteLevelBPETokenizer, tokenizers.SentencePieceBPETokenizer])
def test_a_tokenizer_gives_the_ids_of_the_whole_text(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    tokenizer = kind()
    tokenizer.train_from_iterator([TEXT[:5000]], show_progress=False)
    assert (
        everything(TextDataset(tmp_path, tokenizer, 1))["inputs"].ravel().tolist()
        == tokenizer.encode(TEXT).ids[:-1]
    )
