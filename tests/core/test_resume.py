"""Sharding, and resuming from a saved state."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringfeed
import samples
from ringfeed import DataLoader
from samples import Noisy, Numbers, Sentences, ids
from support import assert_same


def local(dataset, batch_size=1, **options):
    return DataLoader(dataset, batch_size, **{"shuffle": True, "seed": 3, "num_workers": 0, **options})


def rows(batches):
    return [
        (i, draws.tobytes())
        for batch in batches
        for i, draws in zip(batch["id"], batch["draws"], strict=True)
    ]


def check_resume(load, length, before, after, data):
    """Stop a job at any step, and finish its epoch with another batch size and world size."""

    def job(batch_size, world):
        return [load(batch_size, shard=(rank, world), pad_ranks=padded) for rank in range(world)]

    def train(loader, steps=None):
        return [row for batch in islice(loader, steps) for row in rows([batch])[: loader.valid_rows]]

    padded = data.draw(st.booleans()) or before[0] == 1 or after[0] == 1 or length < before[1]
    first, reference = job(*before), local(Noisy(length), 16)
    steps = data.draw(st.integers(0, len(first[0])))
    for loader in (*first, reference):
        loader.set_epoch(2)
    seen = [row for loader in first for row in train(loader, steps)]
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    padded = padded or length - len(seen) < after[1]
    second = job(*after)
    for loader in second:
        loader.load_state_dict(json.loads(state))
        loader.set_epoch(2)
    assert len({len(iter(loader)) for loader in second}) == 1
    seen += [row for loader in second for row in train(loader)]
    assert sorted(seen) == sorted(rows(reference))
    assert {loader.epoch for loader in second} == {3}


shapes = st.tuples(st.integers(1, 9), st.integers(1, 4))


@settings(max_examples=150)
@given(st.integers(1, 80), shapes, shapes, st.data())
def test_resuming_loses_and_repeats_nothing(length, before, after, data):
    check_resume(lambda size, **options: local(Noisy(length), size, **options), length, before, after, data)


def test_resuming_on_a_daemon_or_with_workers_loses_and_repeats_nothing(serve):
    daemon = serve("data=samples:Noisy")

    @settings(max_examples=15)
    @given(shapes, shapes, st.data())
    def check(before, after, data):
        def load(size, **options):
            if data.draw(st.booleans()):
                return daemon.connect("data", size, shuffle=True, seed=3, **options)
            return local(Noisy(), size, num_workers=1, **options)

        check_resume(load, 1000, before, after, data)

    check()


@pytest.mark.parametrize("dataset", [samples.InBatches(29), samples.Collated(29)])
def test_batches_made_as_a_whole_resume_byte_for_byte_from_every_step(dataset):
    whole = list(local(dataset, 4, shard=(1, 3), pad_ranks=True))
    for step in range(len(whole)):
        first, second = (local(dataset, 4, shard=(1, 3), pad_ranks=True, num_workers=n) for n in (0, 1))
        list(islice(first, step))
        second.load_state_dict(first.state_dict())
        assert_same(list(second), whole[step:])


def test_a_state_from_the_first_release_resumes():
    """A stored format, with the seeding that goes with it. If this fails, mend the code, not the values."""
    state = {
        "version": 1,
        "seed": 3,
        "epoch": 1,
        "position": 6,
        "length": 10,
        "fingerprint": "e004d50e1818ef0ce19aaf36",
        "order": "shuffled",
    }
    loader = local(Noisy(10), 4, seed=None)
    loader.load_state_dict(state)
    assert loader.state_dict() == state and loader.seed == 3
    (batch,) = loader
    assert batch["id"].tolist() == [2, 9, 0, 6]
    assert batch["draws"][0].tolist() == [0.9897046226059206, 0.14593760784012122, 0.14052162763601317]


@pytest.mark.parametrize("loop_ended", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_at_the_end_of_an_epoch_resumes_into_the_next(loop_ended, drop_last):
    first, second, third = (local(Numbers(10), 4, drop_last=drop_last) for _ in range(3))
    list(islice(first, None if loop_ended else len(first)))
    state, following = first.state_dict(), ids(first)
    second.load_state_dict(state)
    assert (second.epoch, second.state_dict(), ids(second)) == (1, state, following)
    third.load_state_dict(state)
    third.set_epoch(0)
    assert (ids(third), ids(third)) == ([], following)


def test_set_epoch_never_discards_a_loaded_state_silently():
    first, second = local(Numbers(10), 4), local(Numbers(10), 4)
    first.set_epoch(3)
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ringfeed.StateError, match="epoch 3"):
        second.set_epoch(0)
    second.set_epoch(3)
    assert ids(second) == ids(iterator)
    second.set_epoch(0)


def test_unconsumed_batches_are_given_again_also_across_epochs():
    first, second = local(Numbers(10), 4), local(Numbers(10), 4)
    batches = list(islice(first.forever(), 4))
    for unconsumed in range(1, 5):
        second.load_state_dict(first.state_dict(unconsumed=unconsumed))
        assert_same(list(islice(second.forever(), unconsumed)), batches[-unconsumed:])
    with pytest.raises(ValueError, match="unconsumed=5"):
        first.state_dict(unconsumed=5)


def test_a_state_is_refused_for_other_data_or_another_order():
    state = local(Numbers(10)).state_dict()
    stamped = Numbers(10)
    stamped.fingerprint = "v2"
    for other in (Numbers(11), Numbers(10, width=5), stamped):
        with pytest.raises(ringfeed.DatasetChangedError):
            local(other).load_state_dict(state)
    for options in ({"shuffle": False}, {"weights": np.ones(10)}):
        with pytest.raises(ringfeed.StateError, match="order"):
            local(Numbers(10), **options).load_state_dict(state)
    for damaged in ({}, None, {**state, "version": 2}, {**state, "position": 11}, {**state, "epoch": "0"}):
        with pytest.raises(ringfeed.StateError):
            local(Numbers(10)).load_state_dict(damaged)


def test_resuming_deep_in_a_billion_samples_reads_only_what_is_asked_for(serve):
    loader, reference = (
        serve("data=samples:billion").connect("data", 8, shuffle=True, seed=3),
        local(samples.billion(), 8),
    )
    state = {**loader.state_dict(), "position": 900_000_000}
    for each in (loader, reference):
        each.load_state_dict(state)
    assert len(iter(loader)) == 12_500_000
    assert_same(list(islice(loader, 3)), list(islice(reference, 3)))


def test_one_ranks_glance_at_a_batch_cannot_split_the_ranks():
    loader = local(Numbers(), 4, shard=(0, 2))
    loader.peek()
    next(iter(loader))
    with pytest.raises(ringfeed.ShardingError, match="set_epoch"):
        next(iter(loader))
    loader.set_epoch(0)
    assert len(list(loader)) == len(list(loader)) == 125


def test_the_shard_comes_from_the_environment_at_first_use(monkeypatch):
    auto, unsaid, everything, half = (
        local(Numbers(8), shuffle=False, shard=s) for s in ("auto", None, False, "auto")
    )
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ringfeed.ShardingError, match="RANK=None"):
        len(half)
    monkeypatch.setenv("RANK", "1")
    assert ids(auto) == [1, 3, 5, 7] and len(everything) == 8
    with pytest.raises(ringfeed.ShardingError, match='shard="auto"'):
        len(unsaid)


def test_weights_balance_classes_across_ranks_and_resume(serve):
    daemon, weights = serve("data=samples:Numbers"), np.where(np.arange(1000) < 100, 9.0, 1.0)
    ranks = [daemon.connect("data", 7, weights=weights, seed=3, shard=(rank, 3)) for rank in range(3)]
    seen = [index for loader in ranks for index in ids(islice(loader, 20))]
    rest = local(Numbers(), 16, weights=weights, num_workers=2)
    rest.load_state_dict(ranks[1].state_dict())
    seen += ids(rest)
    assert Counter(seen) == Counter(ids(local(Numbers(), 50, weights=weights)))
    assert sum(index < 100 for index in seen) == 500


@pytest.mark.parametrize("multiple_of", [1, 8])
def test_max_tokens_counts_padding_keeps_ranks_in_step_and_resumes(serve, multiple_of):
    daemon = serve("data=samples:Sentences")
    options = {"max_tokens": 200, "collate_fn": ringfeed.Pad(-1, multiple_of), "shuffle": True, "seed": 3}
    ranks = [daemon.connect("data", shard=(rank, 3), **options) for rank in range(3)]
    batches = [batch for loader in ranks for batch in islice(loader, 9)]
    resumed = [local(Sentences(), shard=(rank, 4), num_workers=rank % 2, **options) for rank in range(4)]
    for loader in resumed:
        loader.load_state_dict(ranks[0].state_dict())
    rest = [list(loader) for loader in resumed]
    batches += [batch for rank in rest for batch in rank]
    assert len(set(map(len, rest))) == 1 and sorted(ids(batches)) == list(range(1000))
    assert max(batch["tokens"].size for batch in batches) <= 200
    assert (
        multiple_of > 1 or np.concatenate([batch["tokens"].ravel() == -1 for batch in batches]).mean() < 0.1
    )
    whole = local(Sentences(), **options)
    assert {frozenset(ids([batch])) for batch in whole} != {frozenset(ids([batch])) for batch in whole}


def test_a_sample_over_the_token_budget_is_named():
    with pytest.raises(ValueError, match=r"Sample \d+ takes 40 tokens"):
        len(local(Sentences(), max_tokens=39, collate_fn=ringfeed.Pad()))
