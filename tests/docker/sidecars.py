"""Sidecars and trainers in locked-down containers, which share one volume and nothing else."""

import json
import secrets
import subprocess
import textwrap
from contextlib import ExitStack
from pathlib import Path

GROUP = "10001"
_LOCKED_DOWN = ("--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")


def docker(*arguments, check=True, **options):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def unique_name():
    return f"ringfeed-test-{secrets.token_hex(6)}"


def state(container):
    return json.loads(docker("inspect", "--format={{json .State}}", container).stdout)


class Containers(ExitStack):
    def __init__(self, image):
        super().__init__()
        self._image, self._volume = image, unique_name()
        docker("volume", "create", self._volume)
        self.callback(docker, "volume", "rm", self._volume)

    def _run(self, *options):
        name = unique_name()
        self.callback(docker, "rm", "--force", name, check=False)
        return name, [
            "run",
            f"--name={name}",
            f"--volume={self._volume}:/run/ringfeed",
            *_LOCKED_DOWN,
            *options,
        ]

    def sidecar(self, *arguments, options=()):
        """Only the sidecar can see the modules beside this one."""
        datasets = f"--volume={Path(__file__).parent}:/datasets:ro", "--workdir=/datasets"
        name, command = self._run("--detach", *datasets, *options)
        docker(*command, self._image, "serve", *arguments, "--group", GROUP)
        return name

    def trainer(self, code, *, in_group=True):
        """Python `code`, as another user. Returns the process that is attached to it."""
        options = ["--interactive", "--user=2001:2001", "--entrypoint=python", "--no-healthcheck"]
        _, command = self._run(
            *options, *[f"--group-add={GROUP}"] * in_group, "--env=RINGFEED_ADDRESS=/run/ringfeed"
        )
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["docker", *command, self._image, "-uc", textwrap.dedent(code)]
        process = self.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.callback(process.kill)
        return process


def output_of(trainer, reply=""):
    """What a trainer prints from here to its successful end."""
    out, err = trainer.communicate(reply, timeout=120)
    assert trainer.returncode == 0, err
    return out
