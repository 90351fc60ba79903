import pickle
import struct

import numpy as np
import pytest
from reading import assert_refused, cut_short, everything

from ringfeed import DatasetChangedError, TokenDataset
from ringfeed_shared.seeding import seeded
from support import assert_same, run_python

TOKENS = np.arange(101, dtype="<u2")


@pytest.fixture
def folder(tmp_path):
    """The same tokens in every format."""
    TOKENS.tofile(tmp_path / "bare.bin")
    TOKENS.tofile(tmp_path / "megatron.bin")
    (tmp_path / "megatron.idx").write_bytes(struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 8, 1, 2, 101, 0, 0, 1))
    (tmp_path / "gpt2.bin").write_bytes(struct.pack("<3i1012x", 20240520, 1, 101) + TOKENS.tobytes())
    (tmp_path / "llama.bin").write_bytes(struct.pack("<3i1012x101I", 20240801, 7, 101, *TOKENS))
    np.save(tmp_path / "numpy.npy", TOKENS.astype(">u2"))
    return tmp_path


@pytest.mark.parametrize(
    "name", ["bare.bin", "megatron.bin", "megatron.idx", "megatron", "gpt2.bin", "llama.bin", "numpy.npy"]
)
def test_every_format_gives_the_same_windows(folder, name):
    dataset = pickle.loads(pickle.dumps(TokenDataset(folder / name, 10, "u2" if "bare" in name else None)))
    inputs = np.arange(100).reshape(10, 10)
    assert_same(everything(dataset), {"inputs": inputs, "targets": inputs + 1})
    assert dataset.metadata == {"seq_len": 10, "num_tokens": 101}


def test_shards_may_differ_in_format(folder):
    (folder / "bare.bin").unlink()
    batch = everything(TokenDataset(folder, 10, out_dtype="int32"))
    assert_same(batch["targets"].ravel(), np.tile(np.arange(1, 101, dtype=np.int32), 4))


@pytest.mark.parametrize("stride", [1, 3, 8, 20])
def test_windows_start_every_stride_and_never_span_files(tmp_path, stride):
    shards = np.split(TOKENS, [0, 8, 17, 50])
    for number, shard in enumerate(shards):
        shard.tofile(tmp_path / f"part_{number * 4}.bin")
    windows = np.array([shard[n : n + 9] for shard in shards for n in range(0, len(shard) - 8, stride)], int)
    batch = everything(TokenDataset(tmp_path / "part_*", 8, "uint16", stride=stride))
    assert_same(batch, {"inputs": windows[:, :-1], "targets": windows[:, 1:]})


def test_random_offsets_move_and_stay_in_the_file(folder):
    dataset, ends = TokenDataset(folder / "numpy.npy", 10, random_offset=True), set()
    for epoch in range(200):
        with seeded(0, epoch):
            ends.add(dataset[-1]["targets"][-1])
    assert ends == set(range(90, 101))


def test_there_may_be_more_shards_than_descriptors(tmp_path):
    for number in range(2000):
        np.arange(8 * number, 8 * number + 9, dtype=np.uint16).tofile(tmp_path / f"{number}.bin")
    script = """
        import resource, sys, ringfeed
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        dataset = ringfeed.TokenDataset(sys.argv[1], 4, "uint16")
        with ringfeed.DataLoader(dataset, 500, shuffle=True, num_workers=2) as loader:
            print(*(token for batch in loader for token in batch["inputs"].ravel()))
    """
    assert sorted(map(int, run_python(script, tmp_path).split())) == list(range(16_000))


@pytest.mark.parametrize("name", ["megatron.bin", "megatron.idx", "gpt2.bin", "numpy.npy"])
def test_a_truncated_file_is_refused_or_noticed(folder, name):
    dataset = TokenDataset(folder / name, 10)
    cut_short(folder / name)
    assert_refused(lambda: TokenDataset(folder / name, 10), name, "truncated")
    if name != "megatron.idx":  # It is read only at the start.
        with pytest.raises(DatasetChangedError, match=name):
            dataset[0]


def test_the_stored_type_is_never_guessed(folder):
    assert_refused(lambda: TokenDataset(folder / "bare.bin", 10), "bare.bin", "dtype=")
    assert_refused(lambda: TokenDataset(folder / "bare.bin", 10, "uint32"), "202 bytes")
    assert_refused(lambda: TokenDataset(folder / "gpt2.bin", 10, "int64"), "uint16", "out_dtype")


def test_a_token_that_does_not_fit_is_located(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 3])
    np.save(tmp_path / "b.npy", [1, 2, 300])
    assert_refused(lambda: everything(TokenDataset(tmp_path, 2, out_dtype="uint8")), "300", "b.npy")


def test_a_folder_of_two_splits_is_refused(tmp_path):
    for name in ("train.bin", "val.bin"):
        TOKENS.tofile(tmp_path / name)
    assert_refused(lambda: TokenDataset(tmp_path, 10, "uint16"), "train.bin", "val.bin")
    assert_refused(lambda: TokenDataset(tmp_path / "test*", 10, "uint16"), "No file matches")


@pytest.mark.parametrize("option", ["seq_len", "stride"])
def test_sizes_are_positive_integers(folder, option):
    for value, error in ((0, ValueError), (2.0, TypeError)):
        with pytest.raises(error, match=option):
            TokenDataset(folder / "gpt2.bin", **{"seq_len": 4, option: value})


@pytest.mark.parametrize("name", ["gpt2.bin", "llama.bin", "numpy.npy"])
def test_fingerprints_never_change(folder, name):
    options = {}, {"stride": 3}, {"random_offset": True}
    assert [TokenDataset(folder / name, 10, **each).fingerprint for each in options] == [
        "93e61f279a276b7014351661",
        "02d17032cc525709ac6ee964",
        "de52a18854bc043b5395712c",
    ]
