import pytest
from framework_scripts import needs, reports


@needs("jax")
@pytest.mark.parametrize(("world", "checks"), [(1, 4), (2, 2)])
def test_the_checks_in_jax_runs_pass(tmp_path, world, checks):
    assert reports("jax_runs.py", cwd=tmp_path, world=world) == [checks] * world
