import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.lib.format import write_array
from reading import assert_refused, cut_short, everything

from ringfeed import DatasetChangedError, NpyDataset
from support import assert_same

X = np.arange(60_000).reshape(-1, 6)
ROWS = np.random.default_rng(0).integers(len(X), size=9000)


def save_version(path, array, version):
    with open(path, "wb") as file:
        write_array(file, array, (version, 0))


def save_structured(folder, array):
    records = np.zeros(len(array), [("odd", "u1"), ("x", array.dtype, array.shape[1:])])
    records["x"] = array
    np.save(folder / "records.npy", records)


def save_shards(folder, array, change=lambda number, shard: shard):
    for number, shard in enumerate(np.split(array, [1, 1, *range(500, 6000, 500)])):
        np.save(folder / f"x_{number}.npy", change(number, shard))


def save_archived_shards(folder, array):
    for number, shard in enumerate(np.split(array, 4)):
        np.savez(folder / f"part-{number}.npz", y=shard[:, 0], x=shard)


WAYS = {
    "version 1": lambda folder, x: save_version(folder / "x.npy", x, 1),
    "version 2": lambda folder, x: save_version(folder / "x.npy", x, 2),
    "version 3": lambda folder, x: save_version(folder / "x.npy", x, 3),
    "Fortran": lambda folder, x: np.save(folder / "x.npy", np.asfortranarray(x)),
    "big-endian": lambda folder, x: np.save(folder / "x.npy", x.astype(">i8")),
    "structured": save_structured,
    "unaligned archive": lambda folder, x: np.savez(folder / "all.npz", x=x),
    "compressed": lambda folder, x: np.savez_compressed(folder / "all.npz", x=np.asfortranarray(x)),
    "shards": save_shards,
    "shards in archives": save_archived_shards,
    "mixed shards": lambda folder, x: save_shards(folder, x, lambda n, s: s.astype(">i4") if n % 2 else s),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_rows_and_fingerprint(tmp_path, way):
    folder = tmp_path / "mes données [1]"
    folder.mkdir()
    WAYS[way](folder, X)
    for stray in (".DS_Store", "._x.npy", "README"):
        (folder / stray).write_bytes(b"\0\5\26\7")
    dataset = pickle.loads(pickle.dumps(NpyDataset(folder, fields=["x"])))
    assert_same(dataset.read(ROWS).batch(), {"x": X[ROWS]})
    assert dataset.fingerprint == "5488f697d3b8cfb435fe15e2"  # Saved states hold it.


@pytest.mark.parametrize("way", WAYS)
def test_no_way_of_saving_loads_the_whole_array(tmp_path, way):
    large = np.zeros((2**13, 2**8), np.int64)
    WAYS[way](tmp_path, large)
    tracemalloc.start()
    try:
        NpyDataset(tmp_path, fields=["x"]).read(np.arange(0, len(large), 100))
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(), (1,), (3, 2), (5000,)])
@pytest.mark.parametrize(("stored", "dtype"), [("<i8", None), ("<i8", "float32"), (">i8", None)])
@pytest.mark.parametrize("form", ["plain", "unaligned archive", "structured"])
def test_shards_of_any_row_shape_are_read_as_one_array(tmp_path, shape, stored, dtype, form):
    whole = np.arange(40 * np.prod(shape, dtype=int)).reshape(40, *shape)
    for number, shard in enumerate(np.split(whole, [0, 1, 7, 7, 30])):
        (folder := tmp_path / str(number)).mkdir()
        WAYS["version 1" if form == "plain" else form](folder, shard.astype(stored))
        (file,) = folder.iterdir()
        file.rename(tmp_path / f"x_{number}{file.suffix}")
    rows = ROWS[:200] % 40
    batch = NpyDataset(tmp_path, dtype, fields=["x"]).read(rows).batch()
    assert_same(batch, {"x": whole[rows].astype(dtype or int)})


def test_the_members_of_a_structured_array_are_fields(tmp_path):
    records = np.array([((1, 2), "é"), ((3, 4), "b")], [("点", [("x", ">i2"), ("y", "f4")]), ("name", "U3")])
    save_version(tmp_path / "r.npy", records, 3)
    expected = {"点.x": np.int16([1, 3]), "点.y": np.float32([2, 4]), "name": ["é", "b"]}
    assert_same(everything(NpyDataset(tmp_path)), expected)
    np.save(tmp_path / "label.npy", [5, 6])
    assert list(NpyDataset(tmp_path, fields=["r.点", "label"])[0]) == ["r.点.x", "r.点.y", "label"]


def test_fields_and_dtypes_are_chosen_by_name(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2], y=[3, 4], pickled=np.array([{}, {}]))
    dataset = NpyDataset(tmp_path, {"x": "uint8"}, fields=["y", "x"])
    assert_same(everything(dataset), {"y": np.array([3, 4]), "x": np.uint8([1, 2])})
    assert_refused(lambda: NpyDataset(tmp_path, fields=["z"]), "'z'", "['x', 'y', 'pickled']")
    assert_refused(lambda: NpyDataset(tmp_path, {"z": "uint8"}, fields=["x"]), "'z'")
    assert_refused(lambda: NpyDataset({"x": tmp_path / "a.npz"}), "a.npz", "several arrays")
    for fields in ("xy", []):
        with pytest.raises(ValueError, match="list of one or more"):
            NpyDataset(tmp_path, fields=fields)


def test_shards_are_named_by_number_by_folder_or_outright(tmp_path):
    (tmp_path / "x").mkdir()
    for number in range(12):
        np.save(tmp_path / f"x/{number}.npy", [number])
        np.save(tmp_path / f"y-{number}-of-12.npy", [-number])
    expected = {"x": np.arange(12), "y": -np.arange(12)}
    assert_same(everything(NpyDataset(tmp_path, fields=["x", "y"])), expected)
    assert_same(everything(NpyDataset({"x": tmp_path / "x", "y": tmp_path / "y-*"})), expected)
    (tmp_path / "y-3-of-12.npy").unlink()
    assert_refused(lambda: NpyDataset(tmp_path), "one of 12 shards", "11")


def test_shards_that_do_not_pair_up_are_refused(tmp_path):
    for name in ("x_0", "x_1", "y_0", "y_2"):
        np.save(tmp_path / f"{name}.npy", [1])
    assert_refused(lambda: NpyDataset(tmp_path), "missing", "y_2.npy", "x_1.npy")


def test_a_shard_that_changes_is_noticed(tmp_path):
    save_shards(tmp_path, X)
    dataset = NpyDataset(tmp_path)
    np.save(tmp_path / "x_3.npy", X[:1])
    with pytest.raises(DatasetChangedError, match="x_3"):
        dataset.read(ROWS)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_bad_file_gets_one_line_with_its_name(tmp_path, save):
    path = tmp_path / ("x.npy" if save is np.save else "x.npz")
    assert_refused(lambda: NpyDataset(path), path, "does not exist")
    save(path, np.array([{}, None]))
    assert_refused(lambda: NpyDataset(path), path, "pickled")
    save(path, X)
    cut_short(path, 100)
    assert_refused(lambda: NpyDataset(path), path, "truncated")
    for content in (b"", pickle.dumps(X)):
        path.write_bytes(content)
        assert_refused(lambda: NpyDataset(path), path, "is not an .np")


def test_unequal_lengths_are_both_named(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(3))
    np.save(tmp_path / "y.npy", np.zeros(4))
    assert_refused(lambda: NpyDataset(tmp_path), "x.npy has 3", "y.npy has 4")
