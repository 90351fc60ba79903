from itertools import chain

import pytest
from framework_scripts import needs, reports

pytestmark = needs("accelerate", "datasets", "transformers")

SAMPLES = list(range(37))


@pytest.fixture(scope="module", params=[1, 3])
def ranks(request, tmp_path_factory):
    return reports("hf_runs.py", cwd=tmp_path_factory.mktemp("hf"), world=request.param)


@pytest.fixture
def accelerate(ranks):
    return ranks[-1]["accelerate"]


def test_gather_for_metrics_gives_each_sample_once_and_in_order(accelerate):
    assert accelerate["metrics"] == accelerate["objects"] == accelerate["drop-in"] == SAMPLES
    assert accelerate["dropped"] == SAMPLES[:36]


def test_ranks_agree_on_a_drawn_seed(accelerate):
    first, second = (list(chain(*epoch)) for epoch in accelerate["epochs"])
    assert sorted(first) == sorted(second) == SAMPLES
    assert first != second


def test_accumulation_syncs_at_the_end_of_an_epoch(accelerate):
    steps = len(accelerate["epochs"][0])
    assert steps % 4
    assert accelerate["syncs"] == [step % 4 == 0 or step == steps for step in range(1, steps + 1)] * 2


def test_load_state_goes_on_from_save_state(accelerate):
    first, second = accelerate["epochs"]
    assert accelerate["resumed"] == [first[4:], second]


def test_trainer_sees_every_sample_in_each_epoch(ranks):
    for run in ("whole", "own loader"):
        seen = [rank["trainer"][run]["seen"] for rank in ranks]
        steps = len(seen[0]) // 2
        for epoch in (slice(steps), slice(steps, None)):
            samples = [number for batches in seen for number in chain(*batches[epoch])]
            assert sorted(set(samples)) == SAMPLES
            assert len(samples) == len(SAMPLES) + -len(SAMPLES) % len(ranks)


@pytest.mark.parametrize("run", ["first epoch", "epoch's end", "second epoch"])
def test_trainer_resumes_exactly_and_replays_nothing(ranks, run):
    for rank in ranks:
        whole, resumed = rank["trainer"]["whole"], rank["trainer"][run]
        steps = len(whole["seen"]) // 2
        done = {"first epoch": 4, "epoch's end": steps, "second epoch": steps + 2}[run]
        assert resumed["seen"] == whole["seen"][done:]
        assert resumed["weights"] == whole["weights"]
        assert resumed["collated"] == len(resumed["seen"])


def test_trainer_resumes_at_another_batch_size(ranks):
    before = [number for rank in ranks for number in chain(*rank["trainer"]["whole"]["seen"][:4])]
    left = -(-(len(SAMPLES) - len(before)) // (3 * len(ranks)))
    after = [number for rank in ranks for number in chain(*rank["trainer"]["larger batches"]["seen"][:left])]
    assert sorted(set(before + after)) == SAMPLES
    assert len(before + after) < len(SAMPLES) + len(ranks)


def test_tables_and_collators_work_as_they_are(ranks):
    table = ranks[0]["table"]
    assert table["plain"] == table["formatted"] == [[[[1, 2], [3, 4]], ["a", "b"]], [[[5, 6]], ["c"]]]
    assert table["padded"] == ["BatchEncoding", [[7, 0], [8, 9]], [[1, 0], [1, 1]]]
