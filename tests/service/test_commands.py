import json
import re
import signal
from importlib.util import find_spec

import numpy as np
import pytest
from commands import HERE, complaint, in_terminal, output, ringfeed_command

import ringfeed
from ringfeed_server.cli.bench import recommend
from support import descendants, is_running, wait_until


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    for name in ("arrays", "year=2026", "unequal"):
        (folder / name).mkdir(parents=True)
        np.save(folder / name / "x.npy", np.arange(12, dtype=np.uint8).reshape(4, 3))
        np.save(folder / name / "y.npy", np.arange(3 if name == "unequal" else 4))
    np.save(folder / "pickled.npy", np.array([{}, None]), allow_pickle=True)
    (folder / "truncated.npy").write_bytes((folder / "arrays/y.npy").read_bytes()[:-5])
    (folder / "train.txt").write_text("to be or not to be")
    (folder / "val.txt").write_text("not to sleep")
    return folder


def test_serve_names_sources_and_gives_all_text_the_first_vocabulary(serve, data):
    daemon = serve("arrays/", "train.txt", "--seq-len", 2, "held_out=val.txt", "year=2026", cwd=data)
    assert [each["name"] for each in daemon.status()["datasets"]] == [
        "arrays",
        "train",
        "held_out",
        "year=2026",
    ]
    assert daemon.status()["ring"]["budget"] <= 2**30
    with daemon.connect("held_out") as loader:
        assert loader.vocabulary == ringfeed.Vocabulary.from_file(data / "train.txt")
        assert loader.vocabulary.decode(loader.peek()["targets"][0]) == "to <unk>"
    assert daemon.stop(signal.SIGINT) == 0


def test_serve_takes_a_saved_vocabulary_and_a_dtype(serve, data):
    saved = ringfeed.Vocabulary.from_corpus("sleep not")
    saved.save(data / "saved.json")
    daemon = serve("val.txt", "arrays", "--seq-len=2", "--vocab=saved.json", "--dtype=int16", cwd=data)
    with daemon.connect("val") as text, daemon.connect("arrays") as arrays:
        assert text.vocabulary == saved
        assert arrays.peek()["x"].dtype == np.int16


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("serve", "There is nothing to serve"),
        ("serve gone.npy", "gone.npy does not exist"),
        ("inspect gone", "Dataset 'gone': "),
        ("serve truncated.npy", "truncated.npy"),
        ("serve pickled.npy", "pickled.npy"),
        ("serve unequal", "y.npy"),
        ("serve train.txt", "with --seq-len"),
        ("serve arrays --seq-len 4", "seq_len does not apply"),
        ("serve os:getpid --dtype int8", "--dtype applies only to a path"),
        ("inspect arrays --dtype int33", "int33"),
        ("serve arrays arrays", "Two sources are called 'arrays'"),
        ("serve name=", "names no source"),
        ("serve arrays --workers 0", "--workers: '0' is not a whole number"),
        ("serve arrays --memory 2", "--memory: 2 bytes is too little"),
        ("serve arrays --address train.txt", "Cannot serve at"),
        ("serve arrays --wokers 2", "--wokers"),
        ("serve --config gone.toml", "gone.toml: No such file"),
        ("inspect absent:make", "No module named 'absent'"),
        ("inspect os:getpid", "Expected a map-style dataset"),
        ("inspect os:sep", "must be a function or a class"),
        ("bench arrays --batch-size 0", "--batch-size: '0' is not a whole number"),
        ("status", "No daemon answers at"),
        ("status --timeout soon", "--timeout: 'soon' is not a positive number of seconds"),
        ("start", "invalid choice: 'start'"),
    ],
)
def test_bad_input_gets_one_line(data, arguments, expected):
    assert expected in complaint(*arguments.split(), cwd=data, RINGFEED_ADDRESS=str(data / "address"))


def test_a_fault_in_the_users_code_gets_one_line_unless_debugging(tmp_path):
    address = ["--address", tmp_path / "address"]
    line = complaint("serve", "served:raising", *address)
    assert re.search(r"Dataset 'raising': KeyError: 'no such split' \(.*served\.py, line \d+\)$", line)
    assert "the disk is gone" in complaint("serve", "served:Unreadable", *address)
    assert "SIGSEGV" in complaint("inspect", "served:Crashing")
    assert "exited with code 0" in complaint("inspect", "served:Exiting")
    assert "in raising" in ringfeed_command("serve", "served:raising", "--log-level=debug", *address).stderr


def test_a_second_daemon_is_refused_before_it_loads_anything(serve):
    daemon = serve("served:numbers", cwd=HERE)
    assert "Another daemon" in complaint("serve", "served:loads_for_ever", "--address", daemon.address)
    assert daemon.status()["datasets"][0]["name"] == "numbers"


def test_inspect_shows_fields_shapes_dtypes_and_counts(data):
    text = output("inspect", data / "arrays")
    assert text.startswith("NpyDataset: 4 samples of 11 B")
    assert re.search(r"^x +\(3,\) +uint8\ny +\(\) +int64$", text, re.MULTILINE)
    facts = json.loads(output("inspect", "served:chatty", "--json"))
    assert (facts["samples"], facts["fields"]) == (100, [{"name": "n", "shape": [], "dtype": "int64"}])


def test_long_work_shows_progress_only_on_a_terminal(data):
    (data / "long.txt").write_text("word " * 4_000_000)
    arguments = "inspect", data / "long.txt", "--seq-len=8"
    with in_terminal(*arguments) as terminal:
        terminal.read_until("samples")
    assert re.search("Tokenising [█░]+ .* of 19.1 MiB", terminal.text.decode(errors="ignore"))
    assert ringfeed_command(*arguments).stderr == ""


def test_the_demo_learns_and_cleans_up(tmp_path):
    text = output("demo", cwd=tmp_path, TMPDIR=str(tmp_path))
    accuracies = dict(re.findall(r"(\w+) +loss .* test accuracy +([\d.]+)%", text))
    assert float(accuracies["mlp"]) > 90 and float(accuracies["linear"]) > 40
    assert "every sample exactly once" in text
    assert not list(tmp_path.iterdir())


def test_an_interrupted_demo_cleans_up(tmp_path):
    with in_terminal("demo", TMPDIR=str(tmp_path)) as terminal:
        terminal.read_until("epoch 0")
        children = descendants(pid=terminal.process.pid)
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(30) in (130, 0)  # It may have finished first.
    wait_until(lambda: not any(map(is_running, children)))
    assert not list(tmp_path.iterdir())


def test_bench_measures_each_worker_count():
    result = json.loads(
        output("bench", "served:Costly", "--workers=1,2", "--batch-size=4", "--seconds=0.2", "--json")
    )
    assert list(result["ringfeed"]) == ["1", "2"]
    assert list(result["torch"]) == (["0", "1", "2"] if find_spec("torch") else [])
    assert all(rate > 0 for loader in ("ringfeed", "torch") for rate in result[loader].values())
    assert "Use --workers 1." in output(
        "bench", "served:numbers", "--workers=1", "--seconds=0.1", "--no-torch"
    )


def test_bench_recommends_the_fewest_workers_that_are_nearly_the_fastest():
    assert recommend({1: 50, 2: 95, 4: 100, 8: 80}) == 2


def test_status_takes_a_timeout_of_any_length(serve):
    daemon = serve("served:numbers", cwd=HERE)
    daemon.status()
    assert "numbers" in output("status", "--address", daemon.address, "--timeout=1e30")


def test_version():
    assert output("--version") == f"ringfeed {ringfeed.__version__}\n"
