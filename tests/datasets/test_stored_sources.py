import pickle

import h5py
import numpy as np
import pytest
import zarr

from ringfeed import (
    ArrayDataset,
    DataLoader,
    DatasetChangedError,
    DatasetError,
    NpyDataset,
    PuzzleDataset,
    Vocabulary,
)
from ringfeed_shared.seeding import seeded

X = np.arange(60_000).reshape(-1, 6)
ROWS = np.random.default_rng(0).integers(len(X), size=9000)
ZARR = zarr.array(X)  # Starts the event loop that Zarr keeps, before any test is audited for leaks.


@pytest.mark.parametrize("dtype", [None, "int32", "float32"])
def test_every_layout_gives_the_same_rows(dtype, tmp_path):
    with h5py.File(tmp_path / "h", "w") as file:
        file["plain"] = X
        file.create_dataset("packed", data=X, compression="gzip")
    unaligned = np.frombuffer(b"0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    layouts = [X, np.asfortranarray(X), X.astype(">i8"), X.repeat(2, 0)[::2], unaligned, ZARR]
    with h5py.File(tmp_path / "h") as file:
        dataset = pickle.loads(pickle.dumps(ArrayDataset(*layouts, *file.values(), dtype=dtype)))
    assert all((column == X[ROWS]).all() for column in dataset.read(ROWS).columns)


@pytest.mark.parametrize(
    ("value", "dtype"), [(300, "u1"), (-1, "u8"), (0.5, "i8"), (np.nan, "i4"), (2**53 + 1, "f8"), (1e9, "f2")]
)
def test_a_lossy_cast_is_refused(value, dtype):
    with pytest.raises(DatasetError, match=r"'x' has the value .*row 1"):
        ArrayDataset(x=[0, value], dtype=dtype).read(np.arange(2))


def test_shards_match_an_archive_and_are_watched(tmp_path):
    np.savez_compressed(tmp_path / "all.npz", x=np.asfortranarray(X))
    for number, shard in enumerate(np.split(X, 20)):
        np.save(tmp_path / f"x_{number}.npy", shard)
    dataset = NpyDataset(tmp_path / "x_*")
    assert (dataset.read(ROWS).batch()["x"] == X[ROWS]).all()
    assert dataset.fingerprint == NpyDataset(tmp_path / "all.npz").fingerprint == "5488f697d3b8cfb435fe15e2"
    np.save(tmp_path / "x_0.npy", X[:1])
    with pytest.raises(DatasetChangedError, match="x_0"):
        dataset[0]


def test_groups_give_one_whole_puzzle_each_epoch(tmp_path):
    rows = np.arange(7)[:, None]
    offsets = {"puzzle_indices": [0, 2, 4, 7], "group_indices": [0, 2, 3], "puzzle_identifiers": [7, 8, 9]}
    for name, values in {"inputs": rows, "labels": rows, **offsets}.items():
        np.save(tmp_path / f"all__{name}.npy", values)
    dataset, seen = PuzzleDataset(tmp_path, by="group"), set()
    for epoch in range(20):
        with seeded(0, epoch):
            seen.add(tuple(dataset.read(np.arange(len(dataset))).columns[2]))
    assert seen == {(7, 7, 9, 9, 9), (8, 8, 9, 9, 9)}


def test_the_saved_vocabulary_never_changes():
    saved = (
        '{"format": "ringfeed-vocabulary", "version": 1, "unit": "words", "words": ["<pad>", "<unk>", "a"]}'
    )
    assert Vocabulary.from_corpus("a a").dumps() == Vocabulary.loads(saved).dumps() == saved


def test_forked_workers_share_hdf5_zarr_and_text(tmp_path):
    with h5py.File(tmp_path / "h", "w") as file:
        file.create_dataset("x", data=X, chunks=(50, 6), compression="gzip")
    with h5py.File(tmp_path / "h") as file:
        dataset = ArrayDataset(file["x"], ZARR, list(map(str, X[:, 0])))
    with DataLoader(dataset, 1000, shuffle=True, seed=0, num_workers=2) as loader:
        first, second, text = map(np.concatenate, zip(*loader, strict=True))
    assert (first == second).all() and (first[:, 0] == text.astype(int)).all()
    assert (np.sort(first, axis=0) == X).all()
