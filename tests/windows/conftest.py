"""What differs on Windows. suite.txt adds those of the other tests that run there as they are."""

import shutil

import pytest


@pytest.fixture
def awkward(tmp_path):
    """A folder with spaces, accents and Chinese in a path of over 260 characters."""
    folder = tmp_path / "Mes modèles & 模型" / ("a" * 120) / ("b" * 120)
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def model(tiny, awkward):
    return shutil.copyfile(tiny, awkward / "modèle 1.gguf")
