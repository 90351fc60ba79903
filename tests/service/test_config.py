import json
import os
import shutil

import numpy as np
import pytest
import served
from commands import HERE, complaint, output, wait_for_log

import ringfeed
from ringfeed_server.config.checks import ConfigError
from ringfeed_server.config.file import read_config
from ringfeed_server.config.listing import list_datasets
from ringfeed_server.config.options import merge_options
from support import assert_same

NO_SOURCES = {"sources": []}


def write_data(data):
    image, arrow, parquet = map(pytest.importorskip, ("PIL.Image", "pyarrow", "pyarrow.parquet"))
    for folder in ("arrays", "puzzles", "images/cat"):
        (data / folder).mkdir(parents=True)
    for name in ("arrays/x", "arrays/y", "puzzles/all__inputs", "puzzles/all__labels"):
        np.save(data / name, np.arange(4, dtype=np.uint8).reshape(2, 2))
    (data / "train.txt").write_text("a b c d e")
    (data / "held_out.txt").write_text("e z a")
    np.arange(5, dtype=np.uint16).tofile(data / "tokens.bin")
    image.new("RGB", (4, 4), (1, 2, 3)).save(data / "images/cat/one.png")
    parquet.write_table(arrow.table({"price": [5, None], "name": ["a", "b"]}), data / "table.parquet")


def test_the_stored_sample_serves_every_kind_of_dataset(serve, tmp_path):
    write_data(tmp_path / "data")
    shutil.copy(HERE / "served.py", tmp_path)
    config = shutil.copy(HERE / "ringfeed.v1.toml", tmp_path)
    daemon = serve("--config", config, address=tmp_path / "sockets", cwd="/")

    def first(name):
        with daemon.connect(name, 10) as loader:
            return loader.peek()

    assert_same(first("arrays"), {"x": np.float32([[0, 1], [2, 3]])})
    assert_same(first("puzzles")["labels"], np.int64([[0, 1], [2, 3]]))
    assert first("train")["inputs"].tolist() == [[2, 3], [4, 5]]
    assert first("held_out")["inputs"].tolist() == [[6, 1]]  # The ids of the first text; z is <unk>.
    assert first("letters")["inputs"].tolist() == [[4, 0, 5]]
    assert first("tokens")["targets"].tolist() == [[1, 2, 3], [2, 3, 4]]
    with ringfeed.DataLoader(ringfeed.ImageFolder(tmp_path / "data/images", 2), num_workers=0) as images:
        assert_same(first("images"), images.peek())
    assert_same(first("table"), {"price": np.int64([5, -1])})
    assert first("own")["n"].tolist() == [204, 206, 208]
    assert first("padded")["tokens"].tolist() == [[1, -1, -1], [1, 2, 3], [1, 2, -1]]
    assert first("padded")["tokens_lengths"].tolist() == [1, 3, 2]
    assert first("collated") == 6
    _, validation = ringfeed.random_split(served.numbers(), [0.9, 0.1], seed=7)
    assert first("validation")["n"].tolist() == [validation[i]["n"] for i in range(10)]
    assert first("joined")["n"].tolist() == [0, 1, 50, 51]
    assert sorted(first("mixed")["n"]) == [0] * 6 + [1] * 2
    status = json.loads(output("status", "--json", "--config", config))
    assert (status["workers"]["count"], status["ring"]["budget"]) == (1, 64 * 2**20)
    inspected = json.loads(output("inspect", "held_out", "--json", "--config", config))
    assert {"name": "held_out", "samples": 1, "fingerprint": inspected["fingerprint"]} in status["datasets"]


def test_flags_override_variables_which_override_the_file(serve, tmp_path):
    config = tmp_path / "ringfeed.toml"
    config.write_text(
        'workers = 5\nmemory = "5MiB"\nlog_format = "json"\n[datasets.n]\nfactory = "gone:gone"'
    )
    variables = {"RINGFEED_CONFIG": str(config), "RINGFEED_WORKERS": "4", "RINGFEED_MEMORY": "4MiB"}
    daemon = serve("--workers", 1, "n=served:numbers", env={**variables, "RINGFEED_LOG_FORMAT": ""}, cwd=HERE)
    status = daemon.status()
    assert (status["workers"]["count"], status["ring"]["budget"]) == (1, 4 * 2**20)
    wait_for_log(daemon, "Serving")
    assert json.loads(daemon.log.read_text().splitlines()[0])["level"] == "info"


OWN = '[datasets.n]\nfactory = "served:numbers"\n'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("wokers = 2", "Unknown key 'wokers'. Did you mean 'workers'?"),
        ("metrics-port = 2", "Did you mean 'metrics_port'?"),
        ("[dataset.n]", "Did you mean 'datasets'?"),
        ('workers = "2"', "'workers' must be an integer, not \"2\"."),
        ("workers = true", "'workers' must be an integer, not true."),
        ('address = ""', "'address' must be a string, not empty."),
        ("workers = 0", "'workers': '0' is not a whole number from 1"),
        ("memory = 4", "'memory': 4 bytes is too little"),
        ('memory = "lots"', "'lots' is not a size"),
        ('log_format = "jsno"', "Did you mean 'json'?"),
        ('group = "no such group"', "There is no group 'no such group'"),
        ("version = 2", "It has version 2, and this ringfeed reads 1."),
        ("workers = ", "Invalid value"),
        ('[datasets]\nn = "data"', "'datasets.n' must be a table"),
        ("[datasets.n]", "'datasets.n' needs 'path', 'factory' or 'parts'."),
        ('[datasets.n]\npth = "x"', "Unknown key 'datasets.n.pth'. Did you mean 'path'?"),
        ('[datasets.n]\ntype = "puzzle"', "Did you mean 'puzzles'?"),
        ('[datasets.n]\ntype = "text"\npath = "x"', "'datasets.n', of type text, needs 'seq_len'."),
        (
            '[datasets.n]\ntype = "npy"\npath = "x"\nseq_len = 4',
            "'datasets.n.seq_len' needs type = ",
        ),
        ('[datasets.n]\nfactory = "served.numbers"', "'datasets.n.factory' must be \"module:callable\""),
        ("[datasets.n]\nparts = [{ factory = 3 }]", "'datasets.n.parts[0].factory' must be"),
        (OWN + "workers = 2", "'datasets.n.workers' belongs at the top of the file"),
        (OWN + "pad = { valeu = 1 }", "Unknown key 'datasets.n.pad.valeu'. Did you mean 'value'?"),
        (OWN + "split = { part = 1 }", "'datasets.n.split' needs 'lengths'."),
        (OWN + 'pad = {}\ncollate_fn = "a:b"', "both 'pad' and 'collate_fn'"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, text, expected):
    config = tmp_path / "ringfeed.toml"
    config.write_text(text)
    with pytest.raises(ConfigError) as raised:
        file = read_config({"config": config})
        merge_options({}, file.table, file.path)
        list_datasets(NO_SOURCES, file)
    assert str(raised.value).startswith(f"{config}: ")
    assert expected in str(raised.value)


def test_a_file_saved_on_windows_is_read(tmp_path):
    config = tmp_path / "ringfeed.toml"
    config.write_text("workers = 3\n", encoding="utf-8-sig", newline="\r\n")
    assert read_config({"config": config}).table == {"workers": 3}
    config.write_text("workers = 3\n", encoding="utf-16")
    assert "must be saved as UTF-8" in complaint("serve", "--config", config)


def test_a_bad_variable_is_named():
    assert "RINGFEED_WORKERS: 'many'" in complaint("serve", "served:numbers", RINGFEED_WORKERS="many")


def test_a_budget_beyond_the_memory_limit_is_lowered(serve):
    daemon = serve("served:numbers", "--memory", "1PiB", cwd=HERE)
    assert daemon.status()["ring"]["budget"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "A budget of 1 PiB does not fit" in daemon.log.read_text()
