import datetime
import decimal
import os
import pickle

import numpy as np
import pytest

from ringfeed_shared.datasets import parquet
from ringfeed_shared.datasets.parquet import ParquetDataset
from ringfeed_shared.errors import DatasetChangedError, DatasetError
from ringfeed_shared.padding import Pad

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def write(tmp_path):
    def write(columns, name="table.parquet", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **{"row_group_size": 2, **options})
        return path

    return write


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


COLUMNS = {
    "int8": pa.array([1, -2, 3], pa.int8()),
    "uint64": pa.array([2**64 - 1, 0, 1], pa.uint64()),
    "float": pa.array([0.5, 1.5, np.inf], pa.float32()),
    "bool": pa.array([True, False, True]),
    "time": pa.array([datetime.datetime(2020, 1, day) for day in (1, 2, 3)]),
    "date": pa.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
    "text": pa.array(["é", None, ""]),
    "no text": pa.array([None] * 3),
    "category": pa.array(["a", "b", "a"]).dictionary_encode(),
    "bytes": pa.array([b"\xff\0", b"", None]),
    "fixed bytes": pa.array([b"ab", b"cd", b"ef"], pa.binary(2)),
    "words": pa.array([["a", None], None, []]),
    "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    "matrix": pa.array([[[1, 2]], [[3, 4]], [[5, 6]]]),
    "tokens": pa.array([[1], [], [2, 3]], pa.large_list(pa.int32())),
    "boxes": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]]),
    "nested": pa.array([[[1], [2, 3]], [], [[4]]]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_each_type_reads_as_arrow_reads_it(write, name):
    table, expected = ParquetDataset(write({name: COLUMNS[name]})), COLUMNS[name].to_pylist()
    assert [plain(sample[name]) for sample in table] == expected
    assert [plain(sample[name]) for sample in table.__getitems__([2, 0, 1])] == [
        expected[i] for i in (2, 0, 1)
    ]
    assert (table.schema is None) == (name in ("tokens", "boxes", "nested"))


def test_a_folder_is_one_table_in_any_order(write, tmp_path):
    for part in (10, 2, 1):
        write({"x": np.arange(5) + 10 * part, "s": ["a"] * 5}, f"day=1/part {part}.parquet")
    write({"x": pa.array([], pa.int64()), "s": pa.array([], pa.large_string())}, "empty.PARQUET")
    write({"x": [0]}, "_temporary/part.parquet")
    (tmp_path / "._part.parquet").write_text("stray")
    table = ParquetDataset(tmp_path)
    assert table.read(np.array([14, 0, 7])).batch()["x"].tolist() == [104, 10, 22]
    assert len(table) == 15 and table.locate(7).endswith("part 2.parquet, row 2")


def test_columns_are_chosen_and_structs_flattened(write):
    path = write({"a": [1], "image": [{"bytes": b"x", "size": {"h": 2}}], "price": [decimal.Decimal(1)]})
    assert ParquetDataset(path, ["image", "a"])[0] == {"image.bytes": b"x", "image.size.h": 2, "a": 1}
    assert ParquetDataset(path, ["image.size.h"])[0] == {"image.size.h": 2}
    with pytest.raises(DatasetError, match=r"'price'.*decimal"):
        ParquetDataset(path)
    with pytest.raises(DatasetError, match="no column 'b'"):
        ParquetDataset(path, ["b"])


def test_an_extension_type_is_read_as_it_is_stored(write):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
    assert ParquetDataset(write({"x": tensors}))[1]["x"].tolist() == [4, 5, 6, 7]


def test_a_wide_table_is_read_in_full(write):
    row = {f"c{n}": n for n in range(150)}
    assert ParquetDataset(write({name: [n] for name, n in row.items()}))[0] == row


def test_lists_give_lengths_and_can_be_padded(write):
    table = ParquetDataset(write({"ids": [[1], [], [2, 3, 4]], "label": [0, 1, 0]}))
    table[2]["ids"][:] = 9
    assert table.lengths.tolist() == [1, 0, 3]
    assert Pad(-1)(table.__getitems__([2, 1]))["ids"].tolist() == [[2, 3, 4], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("column", "filled"),
    [
        ([1, 2, 3, None], [1, 2, 3, -1]),
        ([0.5, 1.5, 2.5, None], [0.5, 1.5, 2.5, -1]),
        ([[1], [], [2, 3], [None, 4]], [[1], [], [2, 3], [-1, 4]]),
        ([[1], [2], [3], None], [[1], [2], [3], []]),
    ],
)
def test_a_null_becomes_a_number_only_on_request(write, column, filled):
    path = write({"x": column})
    with pytest.raises(DatasetError, match=r"'x' has a null in .*table\.parquet, row 3.*fill_null"):
        ParquetDataset(path)
    assert [plain(sample["x"]) for sample in ParquetDataset(path, fill_null={"x": -1})] == filled


@pytest.mark.parametrize("fill", [-1, 0.5, np.nan, 256])
def test_a_fill_must_fit_its_column(write, fill):
    with pytest.raises(DatasetError, match="fill column 'x'"):
        ParquetDataset(write({"x": pa.array([None], pa.uint8())}), fill_null=fill)


def test_files_that_disagree_or_are_damaged_are_named(write):
    first, second = write({"x": [1]}, "a.parquet"), write({"x": [1.5]}, "b.parquet")
    with pytest.raises(DatasetError, match=r"int64 in .*a\.parquet, but double in .*b\.parquet"):
        ParquetDataset([first, second])
    second.write_bytes(second.read_bytes()[:-3])
    with pytest.raises(DatasetError, match=r"b\.parquet as Parquet"):
        ParquetDataset(second)


def test_a_table_too_large_for_memory_can_go_to_disk(write, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "memory_to_spare", lambda: 0)
    path = write({"x": [1, 2, 3]})
    with pytest.raises(DatasetError, match="scratch="):
        ParquetDataset(path)
    assert ParquetDataset(path, scratch=tmp_path)[2] == {"x": 3}
    assert os.listdir(tmp_path) == ["table.parquet"]


def test_the_fingerprint_follows_content_and_not_encoding(write):
    columns = {name: COLUMNS[name] for name in ("int8", "text", "words", "nested")}
    table = ParquetDataset(write(columns))
    other = ParquetDataset(write(columns, "b.parquet", row_group_size=1, compression="zstd"))
    assert table.fingerprint == other.fingerprint == "753a1113df6e3069463a06a7"
    assert pickle.loads(pickle.dumps(table))[0]["text"] == "é"
    assert (
        ParquetDataset(write({**columns, "nested": [[[1], [2, 3]], [], [[5]]]})).fingerprint
        != other.fingerprint
    )
    with pytest.raises(DatasetChangedError):
        table[0]
