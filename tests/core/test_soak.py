import re
import subprocess
import sys

from support import TESTS


def test_a_short_soak_finds_no_wrong_batch_and_no_hang():
    command = [sys.executable, TESTS / "soak.py", "--seconds", "15", "--faults", "30", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"Faults injected: (\d+)", result.stdout)[1]) >= 30
    assert "wrong batches: 0, hangs: 0, errors: 0" in result.stdout
