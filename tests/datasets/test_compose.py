from collections import Counter

import numpy as np
import pytest

from ringfeed_shared.datasets.adapt import adapt
from ringfeed_shared.datasets.arrays import ArrayDataset
from ringfeed_shared.datasets.compose import Concat, Mix, Subset, random_split
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.errors import CollationError, DatasetError
from ringfeed_shared.seeding import seeded


def numbers(start, stop):
    return ArrayDataset(x=np.arange(start, stop))


def values(dataset):
    """Every sample's `x`, checking that each way to read gives the same."""
    found = [int(sample["x"]) for sample in dataset]
    if dataset.__getitems__:
        assert [sample["x"] for sample in dataset.__getitems__(range(len(dataset)))] == found
    return found


class Plain:
    def __init__(self, start, stop, **attributes):
        self.samples = [{"x": x} for x in range(start, stop)]
        vars(self).update(attributes)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        assert type(index) is int
        return self.samples[index]


class Batching(Plain):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("make", [numbers, Plain, Batching])
def test_selections_give_the_right_samples(make):
    assert values(Subset(make(0, 10), [9, -2, 0, 0])) == [9, 8, 0, 0]
    assert values(Subset(make(0, 10), range(8, 1, -3))) == [8, 5, 2]
    assert values(Subset(make(0, 10), [])) == []
    joined = Concat([make(0, 3), make(0, 0), numbers(10, 12), make(20, 21)])
    assert values(Subset(joined, [5, 0, 3, 2, 4])) == [20, 0, 10, 2, 11]


def test_each_kind_of_part_keeps_its_way_of_being_read():
    assert Concat([numbers(0, 2), Subset(numbers(0, 5), [1])]).schema == numbers(0, 1).schema
    assert Concat([numbers(0, 2), ArrayDataset(x=np.ones(2, np.int32))]).schema is None
    assert Concat([numbers(0, 2), Plain(0, 2)]).__getitems__ is None
    assert Map(numbers(0, 2), dict).__getitems__ is None
    assert values(Map(Concat([Batching(0, 2), Plain(2, 3)]), dict)) == [0, 1, 2]
    assert Map(Concat([Batching(0, 2), Plain(2, 3)]), dict).__getitems__
    assert not hasattr(Subset(Plain(0, 2), [0]), "write_sample")
    out = []
    Subset(Plain(0, 5, write_sample=lambda index, out: out.append(index)), [4]).write_sample(0, out)
    assert out == [4]


def test_attributes_are_forwarded():
    first = Plain(0, 3, lengths=[5, 6, 7], metadata={"a": 1, "b": 2}, locate="first:{}".format, frozen=True)
    second = Plain(0, 1, lengths=np.array([8]), metadata={"a": 1, "b": 3})
    subset = Subset(Concat([first, second]), [3, 1])
    assert (subset.lengths.tolist(), subset.metadata) == ([8, 6], {"a": 1})
    assert (subset.locate(0), Map(subset, dict).locate(1)) == (None, "first:1")
    assert not subset.frozen and not subset.varies_by_epoch
    assert Concat([first, Plain(0, 1)]).lengths is None and Map(first, dict).lengths is None
    assert Map(Mix([first], [1]), dict).varies_by_epoch
    with pytest.raises(DatasetError, match="change each epoch"):
        _ = Map(Mix([first], [1]), dict).lengths


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: Subset(Plain(0, 3), [3]), IndexError),
        (lambda: Subset(Plain(0, 3), range(4)), IndexError),
        (lambda: Subset(Plain(0, 3), [True, False, True]), TypeError),
        (lambda: Subset(Plain(0, 3), [0.5]), TypeError),
        (lambda: Concat([]), ValueError),
        (lambda: Concat(Plain(0, 3)), TypeError),
        (lambda: Mix([Plain(0, 3)], [1, 2]), ValueError),
        (lambda: Mix([Plain(0, 3)], [np.nan]), ValueError),
        (lambda: Mix([Plain(0, 3), Plain(0, 0)], [1, 1]), ValueError),
        (lambda: random_split(Plain(0, 3), [1, 1]), ValueError),
        (lambda: random_split(Plain(0, 3), [4, -1]), ValueError),
        (lambda: Map(Plain(0, 3), None), TypeError),
        (lambda: adapt(iter([1])), TypeError),
        (lambda: adapt("data.npy"), TypeError),
        (lambda: adapt(Plain), TypeError),
    ],
)
def test_bad_arguments_are_refused(build, error):
    with pytest.raises(error):
        build()


@pytest.mark.parametrize("lengths", [[0.7, 0.2, 0.1], [7000, 2000, 1000]])
def test_a_split_is_a_partition(lengths):
    parts = random_split(numbers(0, 10_000), lengths, seed=3)
    assert [len(part) for part in parts] == [7000, 2000, 1000]
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(10_000))


@pytest.mark.parametrize("make", [numbers, Plain])
def test_a_mix_follows_its_weights_and_repeats_as_little_as_it_can(make):
    mix = Mix([make(0, 100), make(100, 110), make(200, 210)], [3, 1, 0])
    epochs = []
    for epoch in range(2):
        with seeded(1, epoch):
            epochs.append(values(mix))
        counts = Counter(epochs[-1])
        assert [count for x, count in counts.items() if x < 100] == [1] * 90
        assert [counts[x] for x in range(100, 110)] == [3] * 10
    assert set(epochs[0]) != set(epochs[1])


def test_a_large_mix_gives_the_same_samples_one_by_one_as_in_bulk():
    mix = Mix([numbers(0, 5000), numbers(5000, 80_000)], [1, 1])
    indices = np.arange(0, len(mix), 500)
    assert [mix[index]["x"] for index in indices] == mix.read(indices).columns[0].tolist()


def test_parts_whose_labels_mean_different_classes_give_a_warning():
    with pytest.warns(UserWarning, match="classes differently"):
        Concat([Plain(0, 1, metadata={"classes": [name]}) for name in "ab"])


def test_a_share_below_one_sample_gets_its_turn():
    mix, seen = Mix([numbers(0, 5), numbers(9, 10)], [39, 1], length=10), 0
    for epoch in range(400):
        with seeded(0, epoch):
            seen += (mix.read(np.arange(10)).columns[0] == 9).sum()
    assert 70 < seen < 130


def test_a_batched_map_gets_one_batch_that_it_may_change():
    dataset, calls = numbers(0, 6), []

    def double(batch):
        calls.append(batch["x"].tolist())
        batch["x"] *= 2
        return batch["x"], {"name": [str(x) for x in batch["x"]]}

    doubled = Map(dataset, double, batched=True)
    assert list(doubled.__getitems__([4, 1])) == [(8, {"name": "8"}), (2, {"name": "2"})]
    assert (calls, doubled[-1][0], values(dataset)) == ([[4, 1], [5]], 10, [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("result", [np.ones(1), 3.0, {"x": np.ones(2), "name": "ab"}, ["a"]])
def test_a_batched_map_must_keep_the_rows(result):
    with pytest.raises(CollationError, match="one row for each sample"):
        Map(numbers(0, 6), lambda batch: result, batched=True).__getitems__([0, 1])


def test_fingerprints_follow_content_and_options():
    plain = Plain(0, 4)
    datasets = [
        *(Subset(plain, indices) for indices in ([0, 1], [1, 0], range(2, 4))),
        *(Subset(Plain(0, 4, fingerprint=own), [0, 1]) for own in ("a", lambda: "b")),
        *(Mix([plain, plain], weights) for weights in ([1, 1], [1, 2])),
        *(Map(numbers(start, start + 4), dict) for start in (0, 1)),
        Concat([plain, Plain(0, 1)]),
        Concat([Plain(0, 1), plain]),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == len(datasets)


def test_stored_formats_do_not_change():
    plain = Plain(0, 4, fingerprint="v1")
    mix = Mix([plain, Plain(10, 14)], [1, 3])
    with seeded(5, 2):
        assert values(mix) == [13, 10, 0, 11, 2, 12, 13, 10]
    assert random_split(Plain(0, 8), [3, 5], seed=1)[0].indices.tolist() == [6, 0, 5]
    datasets = mix, Subset(plain, [2]), Subset(plain, range(2)), Concat([plain]), Map(plain, dict)
    assert [dataset.fingerprint for dataset in datasets] == [
        "4ef739469d12685f7f5f4315",
        "baf138dfd45cc528f43ada43",
        "7f212c383a6b2be33a2043b1",
        "1663080fbb51fc213b839b3d",
        "b74baf7f098956c45630570e",
    ]


def test_exact_torch_datasets_become_built_ins():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    tensors = data.TensorDataset(torch.arange(6.0), torch.arange(6))
    nested = data.Subset(data.ConcatDataset([tensors, tensors]), torch.tensor([7, -1]))
    assert [column.tolist() for column in adapt(nested).read(np.arange(2)).columns] == [[1, 5], [1, 5]]
    assert adapt(data.TensorDataset(torch.arange(3)))[2] == (2,)
    assert Map(tensors, lambda sample: sample[0].neg())[2] == -2
    subclass = type("Own", (data.TensorDataset,), {})(torch.arange(3))
    by_key = data.Subset({"a": 1}, ["a"])
    assert adapt(subclass) is subclass and adapt(by_key) is by_key


def test_a_subclass_that_changes_samples_is_read_through_its_own_method():
    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return {"x": -super().__getitem__(index)["x"]}

    assert values(Subset(Negated(x=np.arange(4)), [3, 1])) == [-3, -1]
