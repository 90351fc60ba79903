import pytest

from ringfeed_server.pace import History, Moment, Situation
from ringfeed_shared.protocol import Report

AT_EASE = Situation(starved=False, cramped=False, crowded_out=False)


def history_of(*phases, step_s=0.5):
    """Each phase is (seconds, the share of them spent waiting, the workers' load), at 100 samples a second."""
    history, now, waited, worked = History(), 0.0, 0.0, 0.0
    history.add(Moment(now, Report(), worked))
    for seconds, waits, load in phases:
        for _ in range(round(seconds / step_s)):
            now, waited, worked = now + step_s, waited + waits * step_s, worked + load * step_s
            history.add(Moment(now, Report(samples=round(100 * now), waited_s=waited, elapsed_s=now), worked))
    return history


@pytest.mark.parametrize(
    ("waits", "load", "situation", "verdict"),
    [
        (0.02, 1.0, AT_EASE._replace(cramped=True, crowded_out=True), "trainer-bound"),
        (0.5, 0.95, AT_EASE, "workers saturated"),
        (0.5, 0.95, AT_EASE._replace(cramped=True), "workers saturated"),
        (0.5, 0.95, AT_EASE._replace(crowded_out=True), "budget too small to share"),
        (0.5, 0.3, AT_EASE._replace(cramped=True), "budget too small"),
        (0.5, 0.3, AT_EASE, "delivery-bound"),
    ],
)
def test_the_verdict_names_what_holds_a_trainer_up(waits, load, situation, verdict):
    pace = history_of((10, waits, load)).pace(10, situation)
    assert pace.verdict == verdict
    assert pace[1:] == pytest.approx((100, waits, load))


@pytest.mark.parametrize("step_s", [0.01, 0.5])
def test_only_the_last_seconds_count(step_s):
    history = history_of((100, 0.0, 0.1), (6, 0.8, 1.0), step_s=step_s)
    assert history.pace(106, AT_EASE).wait_share == pytest.approx(0.8)


def test_silence_is_a_stall_only_if_the_trainer_has_nothing_to_read():
    history = history_of((10, 0.0, 0.1))
    assert history.pace(20, AT_EASE)[:3] == ("idle", 0, 0)
    assert history.pace(20, AT_EASE._replace(starved=True))[:3] == ("stalled", 0, 1)


def test_slow_steps_are_not_silence():
    assert history_of((60, 0.0, 0.1), step_s=20).pace(75, AT_EASE).verdict == "trainer-bound"


def test_a_new_trainer_has_no_rate():
    assert History().pace(0, AT_EASE).verdict == "idle"
    assert history_of().pace(1, AT_EASE).verdict == "starting"
