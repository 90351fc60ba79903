import pickle
import tracemalloc

import numpy as np
import pytest
import tiktoken
import tokenizers
from reading import assert_refused, everything

from ringfeed import DatasetChangedError, TextDataset, Vocabulary
from support import assert_same

TEXT = "".join(f"café {n % 97} word{n % 13}.\n" for n in range(15_000))  # Long enough to be read in pieces.


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    return tmp_path / "a.txt"


def tokens_of(path, vocab, **options):
    batch = everything(TextDataset(path, vocab, 1, **options))
    return [*batch["inputs"].ravel().tolist(), batch["targets"][-1, 0]]


def test_a_vocabulary_is_sorted_and_knows_unknown_words():
    vocabulary = Vocabulary.from_corpus("to be\tor  not\nto be ! <unk>")
    assert vocabulary.id_to_word == ("!", "<pad>", "<unk>", "be", "not", "or", "to")
    assert (len(vocabulary), vocabulary.word_to_id["be"], vocabulary.pad_id) == (7, 3, 1)
    assert vocabulary.encode("to see") == [6, 2]
    assert vocabulary.decode(np.array([6, 2])) == "to <unk>"
    with pytest.raises(ValueError, match="-1"):
        vocabulary.decode([-1])


def test_a_vocabulary_of_characters_keeps_spaces():
    vocabulary = Vocabulary.from_corpus("é a\n", "characters")
    assert vocabulary.decode(vocabulary.encode("a é\nb😀")) == "a é\n<unk><unk>"


def test_the_saved_vocabulary_never_changes(tmp_path):
    saved = (
        '{"format": "ringfeed-vocabulary", "version": 1, "unit": "words", "words": ["<pad>", "<unk>", "a"]}'
    )
    vocabulary, path = Vocabulary.from_corpus("a a"), tmp_path / "v.json"
    vocabulary.save(path)
    assert path.read_text() == f"{saved}\n"
    path.write_text(saved.replace(", ", ",\n"), "utf-8-sig", newline="\r\n")
    assert Vocabulary.load(path) == vocabulary
    for damaged in (saved[:-9], "[]", saved.replace("1", "2"), saved.replace('"a"', '"<pad>"')):
        path.write_text(damaged)
        assert_refused(lambda: Vocabulary.load(path), path)


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_a_built_a_given_and_a_saved_vocabulary_agree(path, unit):
    vocabulary = Vocabulary.from_corpus(TEXT, unit)
    vocabulary.save(path.with_suffix(".json"))
    assert TextDataset(path, unit, 1).vocabulary == Vocabulary.from_file(path, unit) == vocabulary
    for vocab in (unit, vocabulary, path.with_suffix(".json")):
        assert tokens_of(path, vocab) == vocabulary.encode(TEXT)


@pytest.mark.parametrize(("text", "length"), [("", 0), ("a b c", 0), ("a b c d", 1), ("a b c d e f g", 2)])
def test_windows_do_not_overlap(path, text, length):
    path.write_text(text)
    inputs = 2 + np.arange(3 * length).reshape(length, 3)
    assert_same(everything(TextDataset(path, "words", 3)), {"inputs": inputs, "targets": inputs + 1})


def test_files_are_joined_and_each_is_watched(tmp_path):
    for name, text in {"1.txt": "a b c", "2.txt": "", "3.md": "d", "10.TXT": "e f", "._1.txt": "z"}.items():
        (tmp_path / name).write_text(text)
    dataset = TextDataset(tmp_path, "words", 2, stride=1)
    assert [dataset.vocabulary.decode(row) for row in everything(dataset)["targets"]] == [
        "b c",
        "c d",
        "d e",
        "e f",
    ]
    assert dataset.locate(3) == str(tmp_path / "3.md")
    (tmp_path / "3.md").unlink()
    assert dataset[0]["inputs"].tolist() == [2, 3]
    with pytest.raises(DatasetChangedError, match=r"3\.md"):
        dataset[2]


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_a_bom_and_crlf_read_as_clean_text(path, unit):
    clean = tokens_of(path, unit)
    path.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert tokens_of(path, unit) == clean
    for encoding in ("cp1252", "utf-16"):
        path.write_text(TEXT, encoding)
        assert_refused(lambda: TextDataset(path, unit, 1), path, "encoding=")
        assert tokens_of(path, unit, encoding=encoding) == clean


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_memory_does_not_grow_with_the_text(path, unit):
    path.write_text(f"{'a' * 60} b " * 300_000)
    tracemalloc.start()
    try:
        TextDataset(path, unit, 8)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [tokenizers.ByteLevelBPETokenizer, tokenizers.SentencePieceBPETokenizer])
def test_a_tokenizer_gives_the_ids_of_the_whole_text(path, kind):
    tokenizer = kind()
    tokenizer.train_from_iterator([TEXT[:5000]], show_progress=False)
    assert tokens_of(path, tokenizer) == tokenizer.encode(TEXT).ids


@pytest.mark.framework_descriptors
def test_a_transformers_tokenizer_neither_truncates_nor_adds_tokens(path):
    from transformers import PreTrainedTokenizerFast

    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([TEXT[:5000]], special_tokens=["<s>"], show_progress=False)
    expected = inner.encode(TEXT).ids
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()))
    assert tokenizer(TEXT[:99], truncation=True, max_length=4).input_ids == [0, *expected[:3]]
    assert tokens_of(path, tokenizer) == expected


def test_a_tiktoken_encoding_keeps_its_special_tokens(path):
    ranks = {bytes([n]): n for n in range(256)} | {b"wo": 256, b" wo": 257, b".\n": 258}
    pattern = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+\n*|\s+"
    encoding = tiktoken.Encoding(
        "small", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|end|>": 259}
    )
    path.write_text(f"{TEXT}<|end|>", "utf-8")
    assert tokens_of(path, encoding) == [*encoding.encode(TEXT), 259]
    assert pickle.loads(pickle.dumps(TextDataset(path, encoding, 8))).metadata["vocab_size"] == 260


def test_other_objects_are_no_vocabulary(path):
    with pytest.raises(TypeError, match="vocab must be"):
        TextDataset(path, {"a": 0}, 1)
    assert_refused(lambda: TextDataset(path, "chars", 1), "chars", "does not exist")


def test_fingerprints_never_change(path):
    datasets = [TextDataset(path, unit, 16) for unit in ("words", "characters")]
    assert [pickle.loads(pickle.dumps(each)).fingerprint for each in datasets] == [
        "c66252e6a8a488e2d20de3c9",
        "eafa3806fcc9a35b4d2a581c",
    ]
