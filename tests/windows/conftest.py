"""What differs on Windows. suite.txt adds those of the other tests that run there as they are."""

import shutil

import pytest


@pytest.fixture
def foreign(tmp_path):
    (folder := tmp_path / "Mes modèles & 模型").mkdir()
    return folder


@pytest.fixture
def awkward(foreign):
    """Over 260 characters, too. Wine cannot resolve such a path, which the hub's cache and the prompts' notes need."""
    folder = foreign / ("a" * 120) / ("b" * 120)
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def model(tiny, awkward):
    return shutil.copyfile(tiny, awkward / "modèle 1.gguf")
