from collections import namedtuple

import numpy as np
import pytest

from ringfeed_shared.errors import CollationError
from ringfeed_shared.padding import Pad

Pair = namedtuple("Pair", "tokens label")


def test_each_field_is_padded_with_its_own_value():
    samples = [
        {"inputs": [1, 2, 3], "labels": np.array([4], np.int16), "id": 7, "name": "a"},
        {"name": "b", "inputs": [], "labels": np.array([5, 6], ">i2"), "id": 8},
    ]
    batch = Pad({"labels": -100}, multiple_of=4, lengths=True, mask=True)(samples)
    assert batch["inputs"].tolist() == [[1, 2, 3, 0], [0, 0, 0, 0]]
    assert batch["labels"].tolist() == [[4, -100, -100, -100], [5, 6, -100, -100]]
    assert (batch["inputs"].dtype, batch["labels"].dtype) == (np.int64, np.int16)
    assert (batch["id"].tolist(), batch["name"]) == ([7, 8], ["a", "b"])
    assert batch["inputs_lengths"].tolist() == [3, 0]
    assert batch["labels_mask"].tolist() == [[True, False, False, False], [True, True, False, False]]


def test_structures_are_kept_and_extras_come_last():
    samples = [Pair([], 0), Pair([1.5], 1)]
    assert type(Pad()(samples)) is Pair
    tokens, label, lengths = Pad(lengths=True)(samples)
    assert (tokens.tolist(), label.tolist(), lengths.tolist()) == ([[0], [1.5]], [0, 1], [0, 1])
    nested = Pad({"a.1": 9})([{"a": ("x", [1])}, {"a": ("y", [1, 2])}])
    assert nested["a"][1].tolist() == [[1, 9], [1, 2]]
    assert Pad()([[1], [2, 3]]).tolist() == [[1, 0], [2, 3]]


def test_left_side_and_another_axis():
    padded, mask = Pad(-1, axis=-1, side="left", mask=True)([np.ones((2, 1)), np.ones((2, 3))])
    assert padded.tolist() == [[[-1, -1, 1]] * 2, [[1, 1, 1]] * 2]
    assert mask.tolist() == [[False, False, True], [True] * 3]


def test_only_the_chosen_fields_are_padded():
    samples = [{"x": [1] * n, "one_hot": [0, 1]} for n in (1, 2)]
    batch = Pad(multiple_of=8, fields=["x"], mask="attention_mask")(samples)
    assert {name: array.shape[1] for name, array in batch.items()} == {
        "x": 8,
        "one_hot": 2,
        "attention_mask": 8,
    }


def test_tensors_become_arrays():
    torch = pytest.importorskip("torch")
    batch = Pad(-np.inf)([torch.ones(1), torch.ones(2)])
    assert (type(batch), batch.dtype, batch.tolist()) == (np.ndarray, np.float32, [[1, -np.inf], [1, 1]])


@pytest.mark.parametrize(
    ("pad", "samples", "message"),
    [
        (Pad(-100), [np.ones(2, np.uint8)], "uint8, which cannot be padded with -100"),
        (Pad(-1), [np.ones(2, np.uint64)], "cannot be padded"),
        (Pad(0.5), [[1]], "cannot be padded"),
        (Pad(np.nan), [[1]], "cannot be padded"),
        (Pad(-1e9), [np.ones(2, np.float16)], "cannot be padded"),
        (Pad(), [[1], [1.5]], "int64 .* float64"),
        (Pad(), [np.ones((2, 3)), np.ones((2, 1))], "only the length of axis 0"),
        (Pad(), [[1], 1], "only the length of axis 0"),
        (Pad(), [[1], None], "NoneType"),
        (Pad(), [{"a": [1]}, {"b": [1]}], "structure"),
        (Pad({"lables": -100}), [{"labels": [1]}], "lables"),
        (Pad(mask="m"), [{"a": [1], "b": [1, 2]}], "equal length"),
        (Pad(mask="a"), [{"a": [1]}], "overwrite"),
    ],
)
def test_what_cannot_be_padded_exactly_is_refused(pad, samples, message):
    with pytest.raises(CollationError, match=message):
        pad(samples)


def test_options_travel_as_json():
    pad = Pad({0: np.int8(-1), "b": -np.inf}, np.int64(8), mask="m", fields=[0, "b"], side="left")
    assert Pad.decode(pad.encode()) == pad
    assert Pad.decode(pad.encode()).multiple_of == 8


@pytest.mark.parametrize(
    "text", ["", "[]", '{"x": 1}', '{"value": "0"}', '{"multiple_of": 0}', '{"side": 1}', '{"mask": []}']
)
def test_other_json_is_refused(text):
    with pytest.raises(ValueError, match="not the options of a Pad"):
        Pad.decode(text)
