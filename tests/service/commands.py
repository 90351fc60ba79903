"""Runs the `ringfeed` command as a user would."""

import os
import pty
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import RINGFEED, environment, wait_until

HERE = Path(__file__).parent  # The working folder from which `served:...` can be imported.


def ringfeed_command(*arguments, cwd=HERE, **variables):
    command = [*RINGFEED, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(**variables), timeout=120
    )


def output(*arguments, **options):
    done = ringfeed_command(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def complaint(*arguments, **options):
    """The one line with which the command fails."""
    done = ringfeed_command(*arguments, **options)
    assert done.returncode in (1, 2)
    assert not done.stdout
    (line,) = done.stderr.splitlines()
    assert line.startswith("ringfeed: ")
    return line


def wait_for_log(daemon, text, times=1):
    wait_until(lambda: daemon.log.read_text().count(text) >= times, f"{text!r} in the log")


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self.text = process, screen, b""

    def read_until(self, text):
        """The end of the output raises OSError."""
        while text.encode() not in self.text:
            self.text += self._screen.read(4096)


@contextmanager
def in_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    command = [*RINGFEED, *map(str, arguments)]
    with (
        open(ours, "rb", buffering=0) as screen,
        subprocess.Popen(
            command, stdout=theirs, stderr=theirs, cwd=HERE, env=environment(**variables)
        ) as process,
    ):
        os.close(theirs)
        try:
            yield Terminal(process, screen)
        finally:
            process.terminate()
