from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfeed_shared.errors import ShardingError
from ringfeed_shared.order import Order, WeightedOrder
from ringfeed_shared.packing import PackedOrder
from ringfeed_shared.plan import Recipe


def shuffled(length, seed=0, epoch=0, positions=None):
    order = Order(length, Recipe(shuffle=True, seed=seed))
    return order.indices(epoch, np.arange(length) if positions is None else np.array(positions))


def chi_square_is_plausible(counts):
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5 + 5


@pytest.mark.parametrize("length", [0, 1, 2, 3, 100, 4096, 4097, 8191, 8192, 8193, 65_537, 1_000_003])
def test_an_epoch_is_a_permutation(length):
    assert (np.sort(shuffled(length)) == np.arange(length)).all()


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_tiny_dataset_are_equally_likely(length):
    seen = Counter(tuple(shuffled(length, seed).tolist()) for seed in range(3000))
    assert chi_square_is_plausible([seen[each] for each in permutations(range(length))])


@pytest.mark.parametrize("length", [4097, 6000, 10**6, 10**12])
def test_neighbouring_positions_land_independently(length):
    pairs = np.array([shuffled(length, seed, positions=[0, 1]) for seed in range(2000)])
    assert chi_square_is_plausible(np.histogram2d(*pairs.T, bins=6, range=[[0, length]] * 2)[0])
    assert chi_square_is_plausible(np.bincount((pairs[:, 0] - pairs[:, 1]) % 16))


def test_one_epoch_shows_no_pattern():
    order = shuffled(2**18 + 5)
    assert chi_square_is_plausible(np.histogram2d(order[:-1], order[1:], bins=32)[0])
    assert chi_square_is_plausible(np.bincount(order[:-1] % 32 * 32 + order[1:] % 32))


def test_a_run_does_not_replay_the_next_epoch_of_another_seed():
    assert (shuffled(100, seed=0, epoch=1) != shuffled(100, seed=1, epoch=0)).any()


def test_the_order_never_changes():
    """Saved states point into these orders. If this fails, mend the code, not the numbers."""
    assert shuffled(10).tolist() == [3, 1, 5, 9, 8, 2, 7, 4, 0, 6]
    assert shuffled(5000, 7, 3, [0, 1, 2, 4999]).tolist() == [1342, 4398, 1969, 1047]
    assert shuffled(10**9, 2**63, 1, [0, 900_000_000]).tolist() == [862909240, 623334332]
    weighted = WeightedOrder(8, Recipe(shuffle=True), WeightedOrder.table(range(8), 8))
    assert weighted.indices(1, np.arange(8)).tolist() == [4, 7, 4, 5, 6, 6, 7, 2]
    packed = PackedOrder(
        12, Recipe(shuffle=True, max_tokens=6), PackedOrder.table(np.arange(12) % 3 + 1, 1, 6)
    )
    assert packed.indices(1, np.arange(12)).tolist() == [4, 0, 9, 3, 6, 7, 10, 1, 8, 2, 11, 5]


def steps_of(order, start):
    plan = order.plan(0, start)
    assert plan.cuts.is_sound()
    edges = [plan.cuts.edge(step) for step in range(plan.cuts.steps + 1)]
    for step in range(plan.cuts.steps):
        assert {plan.cuts.step_at(edges[step]), plan.cuts.step_at(edges[step + 1] - 1)} == {step}
    return plan, [order.positions(plan, *edges[step : step + 2]).tolist() for step in range(plan.cuts.steps)]


@given(st.integers(0, 90), st.integers(0, 90), st.integers(1, 7), st.integers(1, 6), st.data())
def test_ranks_cover_the_rest_of_an_epoch_in_equal_steps(length, start, size, world, data):
    start, tail = min(start, length), data.draw(st.sampled_from(["exact", "drop", "pad"]))
    orders = [Order(length, Recipe(size, rank=rank, world=world, tail=tail)) for rank in range(world)]
    left = length - start
    if tail == "exact" and left % world and (size == 1 or left < world):
        with pytest.raises(ShardingError, match=r"drop_last.*pad_ranks"):
            orders[0].plan(0, start)
        return
    plans, ranks = zip(*(steps_of(order, start) for order in orders), strict=True)
    seen = []
    for step, batches in enumerate(zip(*ranks, strict=True)):
        assert {order.position(plan, step) for order, plan in zip(orders, plans, strict=True)} == {
            start + len(seen)
        }
        assert all(0 < len(batch) <= size for batch in batches)
        assert tail == "exact" or len(set(map(len, batches))) == 1
        for order, plan, batch in zip(orders, plans, batches, strict=True):
            seen += batch[: order.real_rows(plan, step, step + 1)]
    dropped = left % (size * world) if tail == "drop" else 0
    assert sorted(seen) == list(range(start, length - dropped))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 4), st.data())
def test_packed_batches_keep_the_budget_and_resume_at_any_world_size(lengths, world, new_world, data):
    table = PackedOrder.table(np.array(lengths), 1, 40)

    def steps(world, start):
        recipes = [Recipe(shuffle=True, rank=rank, world=world, max_tokens=40) for rank in range(world)]
        orders = [PackedOrder(len(lengths), recipe, table) for recipe in recipes]
        ranks = [
            [order.indices(0, np.array(b)).tolist() for b in steps_of(order, start)[1]] for order in orders
        ]
        return orders[0], list(zip(*ranks, strict=True))

    try:
        order, whole = steps(world, 0)
        stop = data.draw(st.integers(0, len(whole)))
        position = order.position(order.plan(0), stop)
        assert steps(world, position)[1] == whole[stop:]
        rest = steps(new_world, position)[1]
    except ShardingError:
        return
    batches = [batch for step in whole[:stop] + rest for batch in step]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) * max(lengths[i] for i in batch) <= 40 for batch in batches)


@given(
    st.lists(st.floats(0, 100), min_size=1, max_size=50).filter(lambda w: sum(w) > 1e-6), st.integers(0, 99)
)
def test_weights_are_met_to_within_one_sample(weights, epoch):
    length, weights = len(weights), np.array(weights)
    order = WeightedOrder(length, Recipe(shuffle=True), WeightedOrder.table(weights, length))
    counts = np.bincount(order.indices(epoch, np.arange(length)), minlength=length)
    assert (abs(counts - weights / weights.sum() * length) < 1 + 1e-9).all()
    assert not counts[weights == 0].any()


@given(st.integers(12, 30_000), st.integers(1, 4), st.booleans(), st.data())
def test_an_interval_does_not_depend_on_those_asked_for_before(length, world, weighted, data):
    recipe = Recipe(3, True, 7, world - 1, world, "pad")
    table = WeightedOrder.table(1.0 + np.arange(length) % 3, length)
    order = WeightedOrder(length, recipe, table) if weighted else Order(length, recipe)
    for _ in range(6):
        plan = order.plan(data.draw(st.integers(0, 1)), data.draw(st.sampled_from([0, 5])))
        begin, end = sorted(data.draw(st.integers(plan.cuts.first, plan.cuts.end)) for _ in range(2))
        expected = order.indices(plan.epoch, order.positions(plan, begin, end))
        assert order.indices_in(plan, begin, end).tolist() == expected.tolist()
