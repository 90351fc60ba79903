"""Datasets opened by their paths alone, and on a daemon."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from reading import assert_refused, save_puzzles

import ringfeed
from ringfeed_shared.datasets.sources import open_source
from support import assert_same

X = np.arange(120, dtype=np.uint16).reshape(30, 4)
FACTORIES = """
import h5py, numpy, ringfeed, zarr

def arrays():
    return ringfeed.ArrayDataset(h5py.File("x.h5")["x"], zarr.array(numpy.arange(30)))
"""
CONFIG = """
[datasets]
shards.path = "shards"
table.path = "t.parquet"
photos = {path = "photos", size = 4}
text = {path = "a.txt", seq_len = 3}
tokens = {type = "tokens", path = "tokens", seq_len = 3, stride = 2, random_offset = true}
groups = {type = "puzzles", path = "puzzles", by = "group", ignore_index = -100}
arrays.factory = "factories:arrays"
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("shards", "tokens", "photos"):
        (tmp_path / name).mkdir()
    for number, shard in enumerate(np.split(X, 3)):
        np.save(f"shards/x_{number}.npy", shard)
        np.save(f"tokens/t_{number}.npy", shard.ravel())
    for number in range(10):
        Image.new("L", (8, 8), number).save(f"photos/{number}.png")
    X.tofile("bare.bin")
    pq.write_table(pa.table({"x": X.tolist()}), "t.parquet")
    (tmp_path / "a.txt").write_text(" ".join(map(str, X.ravel())))
    indices = {"puzzle_indices": range(0, 31, 3), "group_indices": range(0, 11, 2)}
    save_puzzles(tmp_path / "puzzles", inputs=X, labels=X % 3, puzzle_identifiers=range(10), **indices)
    (tmp_path / "puzzles/dataset.json").write_text('{"ignore_label_id": 0}')
    return tmp_path


@pytest.mark.parametrize(
    ("path", "options", "kind", "dtype"),
    [
        ("shards", {"dtype": "int16"}, "NpyDataset", "int16"),
        ("puzzles", {}, "PuzzleDataset", "int32"),
        ("tokens", {}, "NpyDataset", "uint16"),
        ("tokens", {"seq_len": 3, "dtype": "int32"}, "TokenDataset", "int32"),
        ("bare.bin", {"seq_len": 3, "dtype": "uint16"}, "TokenDataset", "int64"),
        ("a.txt", {"seq_len": 3, "dtype": "int32"}, "TextDataset", "int32"),
        ("photos", {"size": 4}, "ImageFolder", "uint8"),
        ("t.parquet", {}, "ParquetDataset", "int64"),
    ],
)
def test_a_path_chooses_its_dataset(files, path, options, kind, dtype):
    dataset = open_source(path, **options)
    assert (type(dataset).__name__, dataset.schema.fields[0].dtype) == (kind, dtype)


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("photos", {"size": 4, "dtype": "float32"}, "dtype does not apply"),
        ("t.parquet", {"dtype": "float32"}, "dtype does not apply"),
        ("photos", {}, "--size"),
        ("a.txt", {}, "--seq-len"),
        ("bare.bin", {"seq_len": 3}, "--dtype"),
        ("puzzles/dataset.json", {}, "Cannot tell"),
        ("nowhere", {}, "does not exist"),
    ],
)
def test_a_missing_or_unusable_option_is_named(files, path, options, cause):
    assert_refused(lambda: open_source(path, **options), path, cause)


def test_a_daemon_gives_the_embedded_batches_and_resumes_their_state(files, serve):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, compression="gzip")
    (files / "factories.py").write_text(FACTORIES)
    (files / "served.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    daemon = serve("--config", "served.toml", "--workers", 2)
    datasets = {
        "shards": ringfeed.NpyDataset("shards"),
        "table": ringfeed.ParquetDataset("t.parquet"),
        "photos": ringfeed.ImageFolder("photos", 4),
        "text": ringfeed.TextDataset("a.txt", "words", 3),
        "tokens": ringfeed.TokenDataset("tokens", 3, stride=2, random_offset=True),
        "groups": ringfeed.PuzzleDataset("puzzles", by="group", ignore_index=-100),
        "arrays": ringfeed.ArrayDataset(X, np.arange(30)),
    }
    options = {"batch_size": 2, "shuffle": True, "seed": 3, "shard": (1, 2)}
    for name, dataset in datasets.items():
        with ringfeed.DataLoader(dataset, **options) as own, daemon.connect(name, **options) as served:
            batches = own.forever()
            next(batches)
            served.load_state_dict(own.state_dict())
            assert_same(*(list(itertools.islice(each, 30)) for each in (served.forever(), batches)))
            assert served.metadata == dict(dataset.metadata)
            assert served.vocabulary == getattr(dataset, "vocabulary", None)
