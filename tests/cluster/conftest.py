import warnings

import pytest
from hosts import why_impossible


@pytest.fixture(scope="session", autouse=True)
def _namespaces_can_be_made():
    if reason := why_impossible():
        warnings.warn(f"THE CLUSTER TESTS DID NOT RUN: {reason}", stacklevel=1)
        pytest.skip(reason)
