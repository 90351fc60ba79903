"""The check between the ranks of a process group. agreement_cases.py holds the cases."""

import json
import sys
from pathlib import Path

import pytest
from hosts import two_hosts

DIFFERENCES = ("data", "seed", "order", "batches")


@pytest.fixture(scope="module")
def errors():
    """For each rank, by case."""
    with two_hosts() as hosts:
        script, log = Path(__file__).with_name("agreement_cases.py"), hosts[0].folder / "log"
        results = [host.folder / f"{host.name}.json" for host in hosts]
        ranks = [host.start(log, sys.executable, script, n, results[n]) for n, host in enumerate(hosts)]
        assert [rank.wait(150) for rank in ranks] == [0, 0], log.read_text()
        return [json.loads(result.read_text()) for result in results]


def test_ranks_that_agree_neither_wait_nor_fail_whichever_loaders_each_one_uses(errors):
    assert not any(errors[0].values())
    assert {case for case, error in errors[1].items() if error} == set(DIFFERENCES)


@pytest.mark.parametrize("what", DIFFERENCES)
def test_the_error_names_the_difference_and_both_ranks(errors, what):
    assert f"differ in their {what}: rank 1 on south has" in errors[1][what]
    assert "but rank 0 on north has" in errors[1][what]
