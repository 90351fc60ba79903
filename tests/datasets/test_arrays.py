import pickle

import h5py
import numpy as np
import pytest
import zarr
from reading import assert_refused

from ringfeed import ArrayDataset, DataLoader, DatasetChangedError, DatasetError
from support import assert_same

X = np.arange(60_000).reshape(-1, 6)
ROWS = np.random.default_rng(0).integers(len(X), size=9000)
ZARR = zarr.array(X)  # Starts the event loop that Zarr keeps, before any test is audited for leaks.


def test_a_sample_is_a_tuple_or_a_dict():
    assert_same(ArrayDataset(X, ["a"] * len(X))[-1], (X[-1], "a"))
    assert_same(ArrayDataset(x=X)[1], {"x": X[1]})
    assert_same(ArrayDataset({"dtype": X})[1], {"dtype": X[1]})
    with pytest.raises(TypeError, match="by position"):
        ArrayDataset(X, y=X)
    with pytest.raises(IndexError):
        ArrayDataset(X)[len(X)]


@pytest.mark.parametrize("dtype", [None, "int32", "float32"])
def test_every_layout_gives_the_same_rows(dtype, tmp_path):
    with h5py.File(tmp_path / "h", "w") as file:
        file["plain"] = X
        file.create_dataset("packed", data=X, compression="gzip")
    unaligned = np.frombuffer(b"0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    layouts = [X, np.asfortranarray(X), X.astype(">i8"), X.repeat(2, 0)[::2], unaligned, ZARR]
    with h5py.File(tmp_path / "h") as file:
        dataset = pickle.loads(pickle.dumps(ArrayDataset(*layouts, *file.values(), dtype=dtype)))
    assert_same(list(dataset.read(ROWS).columns), [X[ROWS].astype(dtype or X.dtype)] * 8)


@pytest.mark.parametrize(
    ("value", "dtype"), [(300, "u1"), (-1, "u8"), (0.5, "i8"), (np.nan, "i4"), (2**53 + 1, "f8"), (1e9, "f2")]
)
def test_a_lossy_cast_is_refused(value, dtype):
    with pytest.raises(DatasetError, match=r"'x' has the value .*row 1"):
        ArrayDataset(x=[0, value], dtype=dtype).read(np.arange(2))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1, 2, 3], "equal numbers of rows"),
        ([[1], [2, 3]], "differ in shape"),
        ([1, "a"], "neither all numbers nor all text"),
        (5, "single value"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_what_is_no_array_of_rows_is_refused(values, cause):
    assert_refused(lambda: ArrayDataset(x=[1, 2], y=values), "'y'", cause)


def test_a_memory_map_is_pickled_as_its_path_and_watched(tmp_path):
    np.save(tmp_path / "x.npy", X)
    saved = pickle.dumps(ArrayDataset(np.load(tmp_path / "x.npy", "r")[::-2, 1:]))
    dataset = pickle.loads(saved)
    assert len(saved) < X.nbytes / 100
    assert_same(dataset.read(np.arange(len(dataset))).batch(), (X[::-2, 1:],))
    np.save(tmp_path / "x.npy", X[:1])
    with pytest.raises(DatasetChangedError, match=r"x\.npy"):
        dataset[0]


def test_an_hdf5_file_that_is_open_for_writing_is_refused(tmp_path):
    with h5py.File(tmp_path / "h", "w") as file:
        file["x"] = X
        assert_refused(lambda: ArrayDataset(file["x"]), '"r"')


def test_forked_workers_share_every_kind_of_array(tmp_path):
    import torch

    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "h", "w") as file:
        file.create_dataset("x", data=X, chunks=(50, 6), compression="gzip")
    others = np.load(tmp_path / "x.npy", "r"), torch.from_numpy(X), zarr.array(X, store=tmp_path / "z")
    with h5py.File(tmp_path / "h") as file:
        dataset = ArrayDataset(list(map(str, X[:, 0])), file["x"], ZARR, *others)
    with DataLoader(dataset, 1000, shuffle=True, seed=0, num_workers=2) as loader:
        text, *columns = map(np.concatenate, zip(*loader, strict=True))
    rows = text.astype(int) // 6
    assert sorted(rows) == list(range(len(X)))
    assert_same(columns, [X[rows]] * 5)
