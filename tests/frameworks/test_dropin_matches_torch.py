"""Differential tests: the drop-in against the installed torch."""

import inspect
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import run_python

torch = pytest.importorskip("torch")

import dropin_support as fixtures  # noqa: E402
from dropin_support import assert_like_torch  # noqa: E402
from torch.utils import data  # noqa: E402

from ringfeed.torch import DataLoader  # noqa: E402

pytestmark = [
    pytest.mark.framework_descriptors,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def generator():
    return torch.Generator().manual_seed(7)


def tensors(length):
    return data.TensorDataset(torch.randn(length, 3).bfloat16(), torch.arange(length))


DATASETS = {
    "noisy": fixtures.Noisy,
    "getitems": fixtures.NoisyBatches,
    "tensors": tensors,
    "subset": lambda n: data.Subset(data.Subset(tensors(n + 1), range(n, -1, -1)), list(range(-n, 0))),
}
ORDERS = {
    "sequential": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": generator()},
    "replacement": lambda n: {
        "sampler": data.RandomSampler(range(n), True, generator=torch.default_generator)
    },
    "twice": lambda n: {"sampler": data.RandomSampler(range(n), False, 2 * n, torch.default_generator)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "lazy": lambda n: {"sampler": fixtures.LazySampler(n)},
}
STOPS = st.lists(st.none() | st.integers(0, 40), min_size=1, max_size=3)


@st.composite
def loader_options(draw):
    options = {
        "num_workers": draw(st.sampled_from([2, 0, 1, 3])),
        "batch_size": draw(st.sampled_from([2, 5, None])),
    }
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
        options["collate_fn"] = draw(st.sampled_from([None, None, fixtures.collate_to_record]))
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 5]))
        options["worker_init_fn"] = draw(st.sampled_from([None, fixtures.set_offset]))
    return options


@pytest.mark.parametrize("order", ORDERS)
@settings(max_examples=10)
@given(st.sampled_from(list(DATASETS)), st.sampled_from([131, 1, 7, 60]), loader_options(), STOPS)
def test_map_style_datasets(order, dataset, length, options, stops):
    assert_like_torch(
        lambda: {"dataset": DATASETS[dataset](length), **ORDERS[order](length), **options}, stops
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("dataset", "persistent"), [("noisy", True), ("noisy", False), ("tensors", True)])
def test_reading_ahead_changes_nothing_after_a_break(order, dataset, persistent):
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": persistent}
    assert_like_torch(
        lambda: {"dataset": DATASETS[dataset](120), **ORDERS[order](120), **options}, (50, None)
    )


@settings(max_examples=25)
@given(st.lists(st.integers(0, 70), min_size=3, max_size=3), loader_options(), STOPS)
def test_iterable_datasets(lengths, options, stops):
    if options.get("persistent_workers") and stops != [None] * len(stops):
        # Once a worker has ended, what torch asks of the others before a break depends on timing.
        lengths = [length + 400 for length in lengths]
    assert_like_torch(lambda: {"dataset": fixtures.NoisyStream(lengths), **options}, stops)


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_sampler(workers):
    batches = [[3, 1], (0,), np.array([4, 4, 2]), [torch.tensor(2), -1], torch.tensor([1, 0])]
    assert_like_torch(lambda: {"dataset": tensors(5), "batch_sampler": batches, "num_workers": workers})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_every_rule_of_default_collate(workers, batch_size):
    samples = [fixtures.sample_forms(i) for i in range(5)]
    assert_like_torch(lambda: {"dataset": samples, "batch_size": batch_size, "num_workers": workers})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [
        [None, None],
        [np.array(["a"]), np.array(["b"])],
        [np.zeros(1), np.zeros(2)],
        [np.zeros(1, int), np.ones(1, int), np.zeros(1, ">i4"), np.zeros(1, ">i4")],
        [[1], [1, 2]],
        [{"a": 1}, {"b": 1}],
        [torch.eye(2).to_sparse()] * 2,
        data.Subset(tensors(2), [0, 2]),
    ],
)
def test_what_torch_cannot_collate_fails_in_the_same_way(dataset, workers):
    def failure(kind):
        batches = iter(kind(dataset, 2, num_workers=workers))
        with pytest.raises(Exception) as caught:
            list(batches)
        list(batches)  # Left to the collector, torch's iterator takes 5 s to stop.
        return caught.type, str(caught.value).splitlines()[-1]

    assert failure(DataLoader) == failure(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_registered_collate_rule_is_used(monkeypatch, workers):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, torch.Tensor, lambda batch, collate_fn_map: sum(batch))
    for dataset in (tensors(4), [np.ones(2)] * 4):
        assert_like_torch(partial(dict, dataset=dataset, batch_size=2, num_workers=workers))


def test_unusual_tensors_from_a_collate_fn():
    def collate(_):
        image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        special = (
            torch.ones(2, requires_grad=True),
            torch.nn.Parameter(torch.ones(1)),
            torch.eye(2).to_sparse(),
        )
        return image, torch.tensor(1.5), torch.tensor([1j]), torch.tensor([True]), *special

    assert_like_torch(lambda: {"dataset": range(2), "collate_fn": collate, "num_workers": 1})


@pytest.mark.parametrize("persistent", [False, True])
def test_datapipes_are_shuffled_and_sharded(persistent):
    def arguments():
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return {"dataset": pipe, "batch_size": 3, "num_workers": 2, "persistent_workers": persistent}

    assert_like_torch(arguments, (None, None))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    code = """
        import sys; sys.path.insert(0, sys.argv[2])
        from dropin_support import *
        options = dict(batch_size=2, shuffle=True, num_workers=2, worker_init_fn=set_offset)
        def seen(kind, method):
            return history(kind, lambda: dict(dataset=Noisy(9), multiprocessing_context=method, **options))
        assert_same_batches(seen(DataLoader, sys.argv[1]), seen(data.DataLoader, "fork"))
        print("same")
    """
    assert run_python(code, method, fixtures.__file__.rpartition("/")[0]) == "same\n"


def test_it_is_torchs_class_with_torchs_checks():
    assert inspect.signature(DataLoader.__init__) == inspect.signature(data.DataLoader.__init__)
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(range(3), shuffle=True, sampler=[0])
    loader = DataLoader(range(5), 2, num_workers=1)
    assert isinstance(loader, data.DataLoader)
    assert vars(loader).keys() == vars(data.DataLoader(range(5), 2, num_workers=1)).keys()
    assert len(loader) == len(iter(loader)) == 3


def test_large_fields_that_are_stacked_in_the_slot():
    def sample(i):
        image = torch.rand(90, 80, 3).permute(2, 0, 1)
        return image, i, image.bfloat16(), {"array": np.random.rand(i // 20 + 1, 9000).T}, image > 0.5

    assert_like_torch(lambda: {"dataset": [sample(i) for i in range(120)], "batch_size": 2, "num_workers": 2})


def test_a_collate_fn_may_keep_what_default_collate_gave_it():
    kept = []

    def collate(samples):
        kept.append(data.default_collate(samples))
        return kept[0].clone(), kept[-1]

    rows = torch.arange(100.0)[:, None].expand(-1, 2**14)
    for number, (first, latest) in enumerate(DataLoader(rows, num_workers=1, collate_fn=collate)):
        assert (first.max(), latest.min()) == (0, number)
