import pytest
from framework_scripts import needs, reports

pytestmark = needs("lightning")

SAMPLES = list(range(23))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The ranks' reports for a strategy, each made once."""
    made = {}

    def fit(strategy):
        if strategy not in made:
            options = {"cwd": tmp_path_factory.mktemp(strategy), "world": 1 if strategy == "auto" else 2}
            made[strategy] = reports("lightning_runs.py", strategy, own_launcher=True, **options)
        return made[strategy]

    return fit


def indices(ranks, run, epoch):
    return [i for rank in ranks for e, batch, _ in rank[run]["train"] if e == epoch for i in batch]


@pytest.mark.parametrize("strategy", ["auto", "ddp", "ddp_spawn"])
def test_every_epoch_and_validation_hold_each_sample_once(fitted, strategy):
    ranks = fitted(strategy)
    epochs = [indices(ranks, "whole", epoch) for epoch in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [SAMPLES] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert sorted(i for rank in ranks for i in rank["whole"]["validation"]) == SAMPLES


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
@pytest.mark.parametrize("run", ["mid-epoch", "last batch", "epoch's end"])
def test_a_resumed_fit_equals_the_uninterrupted_one(fitted, strategy, run):
    for rank in fitted(strategy):
        whole = rank["whole"]["train"]
        steps = len(whole) // 3
        assert rank[run]["train"] == whole[steps + 2 if run == "mid-epoch" else 2 * steps :]
        assert rank[run]["weights"] == rank["whole"]["weights"]


def test_lightning_shards_the_drop_in(fitted):
    epoch = indices(fitted("ddp"), "drop-in", 1)
    assert (sorted(set(epoch)), len(epoch)) == (SAMPLES, 24)  # DistributedSampler repeats one.
