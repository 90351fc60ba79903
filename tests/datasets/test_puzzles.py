import json
import pickle

import numpy as np
import pytest
from reading import assert_refused, cut_short, everything, one_epoch, save_puzzles

from ringfeed import DataLoader, PuzzleDataset
from support import assert_same

# Three groups, with puzzles of 2 and 2 rows, of 3, 5 and 4 rows, and of 1 row. A row's inputs are its number.
SIZES, GROUPS = [2, 2, 3, 5, 4, 1], [0, 2, 5, 6]
IDS = np.repeat(np.arange(10, 16, dtype=np.int32), SIZES)
INPUTS = np.arange(17, dtype=np.uint8).repeat(4).reshape(17, 4)
LABELS = np.arange(68).reshape(17, 4) % 3


@pytest.fixture
def folder(tmp_path):
    described = {"vocab_size": 17, "seq_len": 999, "ignore_label_id": 0, "description": "énigmes"}
    indices = {"puzzle_indices": np.cumsum([0, *SIZES]), "group_indices": GROUPS}
    folder = save_puzzles(
        tmp_path / "train", inputs=INPUTS, labels=LABELS, puzzle_identifiers=range(10, 16), **indices
    )
    text = json.dumps(described, indent=1, ensure_ascii=False)
    (folder / "dataset.json").write_text(text, "utf-8-sig", newline="\r\n")
    return folder


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_each_row_has_its_puzzles_identifier(folder, dtype):
    expected = {"inputs": INPUTS, "labels": LABELS, "puzzle_identifiers": IDS}
    dataset = PuzzleDataset(folder, dtype)
    assert_same(everything(dataset), {name: values.astype(dtype) for name, values in expected.items()})
    assert (dataset[4]["inputs"].tolist(), dataset[4]["puzzle_identifiers"]) == ([4] * 4, 12)


def test_metadata_takes_its_sizes_from_the_arrays(folder):
    assert PuzzleDataset(folder).metadata == {
        "vocab_size": 17,
        "description": "énigmes",
        "ignore_label_id": 0,
        "seq_len": 4,
        "num_examples": 17,
        "total_puzzles": 6,
        "total_groups": 3,
    }


def test_inputs_and_labels_are_enough(tmp_path):
    dataset = PuzzleDataset(save_puzzles(tmp_path, inputs=INPUTS, labels=LABELS))
    assert_same(everything(dataset), {"inputs": INPUTS.astype("i4"), "labels": LABELS.astype("i4")})
    assert dataset.metadata == {"vocab_size": None, "description": None, "seq_len": 4, "num_examples": 17}
    assert_refused(lambda: PuzzleDataset(tmp_path, by="group"), "all__puzzle_indices.npy", "does not exist")
    assert_refused(lambda: PuzzleDataset(tmp_path, ignore_index=-100), "ignore_label_id", "dataset.json")
    save_puzzles(tmp_path, puzzle_identifiers=IDS)
    assert_same(everything(PuzzleDataset(tmp_path))["puzzle_identifiers"], IDS)


def test_a_set_is_chosen_by_name(folder):
    save_puzzles(folder, "hard", inputs=INPUTS[:2], labels=LABELS[:2])
    assert len(PuzzleDataset(folder, set="hard")) == 2
    assert_refused(lambda: PuzzleDataset(folder, set="easy"), "easy__inputs.npy", "['all', 'hard']")
    assert_refused(lambda: PuzzleDataset(folder.parent), f"Name {folder}")


def test_ignore_index_replaces_only_the_ignored_label(folder):
    batch = everything(PuzzleDataset(folder, {"inputs": "uint8"}, ignore_index=-100))
    assert_same(batch["labels"], np.where(LABELS == 0, -100, LABELS).astype(np.int32))
    assert_same(batch["inputs"], INPUTS)
    assert_refused(lambda: PuzzleDataset(folder, "uint32", ignore_index=-100), "-100", "uint32")
    (folder / "dataset.json").write_text('{"ignore_label_id": null}')
    assert (everything(PuzzleDataset(folder, ignore_index=-100))["labels"] == LABELS).all()


def test_groups_draw_one_puzzle_evenly_and_reach_every_row(folder):
    with DataLoader(PuzzleDataset(folder, by="group"), 4, seed=0, num_workers=0) as loader:
        epochs = [one_epoch(loader) for _ in range(300)]
    rows = np.array([epoch["inputs"][:, 0] for epoch in epochs])
    ids = np.array([epoch["puzzle_identifiers"] for epoch in epochs])
    assert (ids == IDS[rows]).all()
    assert (ids == ids[:, [0, 0, 2, 2, 2, 5]]).all()  # A group gives as many rows as its smallest puzzle has.
    assert all(len(set(epoch)) == 6 for epoch in rows)
    assert set(rows.ravel()) == set(range(17))
    assert np.bincount(ids[:, [0, 2, 5]].ravel())[10:] == pytest.approx(
        [150, 150, 100, 100, 100, 300], rel=0.25
    )


def test_ranks_agree_on_the_drawn_puzzles(folder):
    def rows(shard):
        with DataLoader(PuzzleDataset(folder, by="group"), 3, shuffle=True, seed=1, shard=shard) as loader:
            return [one_epoch(loader)["inputs"][:, 0].tolist() for _ in range(5)]

    for whole, first, second in zip(rows(None), rows((0, 2)), rows((1, 2)), strict=True):
        assert (first, second) == (whole[::2], whole[1::2])


@pytest.mark.parametrize(
    ("field", "values", "causes"),
    [
        ("labels", LABELS[:, :3], ["(17, 4)", "(17, 3)"]),
        ("inputs", INPUTS / 2, ["integers", "float64"]),
        ("inputs", np.array([{}]), ["pickled"]),
        ("puzzle_indices", [0, 2, 4, 7, 12, 16, 18], ["0 to 17"]),
        ("puzzle_indices", [0, 4, 2, 7, 12, 16, 17], ["must rise"]),
        ("group_indices", [0, 2, 2, 6], ["empty group"]),
        ("puzzle_identifiers", IDS, ["17 entries", "6 puzzles"]),
    ],
)
def test_files_that_disagree_are_refused(folder, field, values, causes):
    save_puzzles(folder, **{field: values})
    assert_refused(lambda: PuzzleDataset(folder, by="group"), f"all__{field}.npy", *causes)


@pytest.mark.parametrize(("name", "cause"), [("all__labels.npy", "truncated"), ("dataset.json", "JSON")])
def test_a_file_that_is_cut_short_is_named(folder, name, cause):
    cut_short(folder / name)
    assert_refused(lambda: PuzzleDataset(folder), name, cause)


def test_fingerprints_never_change(folder):
    datasets = [PuzzleDataset(folder, **each) for each in ({}, {"by": "group"}, {"ignore_index": -100})]
    assert [pickle.loads(pickle.dumps(each)).fingerprint for each in datasets] == [
        "372262b99fee5046e49b42f6",
        "3c27e46522bbd8c8757a6b04",
        "0d9347af7f1333f601313a98",
    ]
