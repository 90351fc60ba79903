"""These tests use the engine that `docker` is set up for. BASE_IMAGE replaces the Dockerfile's default."""

import os

import pytest
from sidecars import Containers, docker, unique_name

from support import ROOT


@pytest.fixture(scope="session")
def image():
    name = unique_name()
    base = ["--build-arg", "BASE_IMAGE"] if os.environ.get("BASE_IMAGE") else []
    docker("build", "--network=host", *base, "--file", ROOT / "docker/Dockerfile", "--tag", name, ROOT)
    yield name
    docker("image", "rm", name)


@pytest.fixture
def containers(image):
    with Containers(image) as started:
        yield started
