import re
import subprocess

import pytest
from support import ROOT

from pymoe import programs

WITH_LLAMA = ["llama", "api", "server", "programs"]
FOLDERS = ["include", "base", "os", "io", "cache", "predict", "stream", "plan", "lab", "ggml", *WITH_LLAMA, "tests"]


def test_includes_point_one_way():
    assert {path.name for path in (ROOT / "moe").iterdir() if path.is_dir()} == set(FOLDERS)
    for rank, folder in enumerate(FOLDERS):
        for path in (ROOT / "moe" / folder).rglob("*.*"):
            named = re.findall(r'#include "(.*)"', path.read_text())
            assert all(FOLDERS.index(name.split("/")[0]) <= rank for name in named if "/" in name), path
            if folder not in ("include", *WITH_LLAMA):
                assert not any(name.startswith("llama") for name in named), path


@pytest.mark.parametrize("device", ["CPU", "Vulkan0"])
def test_a_bare_ggml_graph_streams_without_libllama(tmp_path, device):
    program = programs.folder() / "stream-without-llama"
    assert "libllama" not in subprocess.check_output(["ldd", program], text=True)
    printed = subprocess.check_output([program, tmp_path / "weights", device], text=True)
    assert f"slots on {device}" in printed
    assert int(printed.split()[-1]) > 0  # evictions
