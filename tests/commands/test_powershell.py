"""What pymoe prints for PowerShell, run by PowerShell. tests/windows has the rest."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.awkward_words import WORDS

from pymoe.system import windows_commands

pytestmark = pytest.mark.skipif(not shutil.which("pwsh"), reason="there is no PowerShell, which ci/test fetches")
PLAIN = [word for word in WORDS if "Start-Process" not in windows_commands.call_in_powershell(["x", word])]


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("words", [WORDS, PLAIN], ids=["handed over whole", "plain"])
def test_every_word_and_variable_arrives_as_it_is(tmp_path, words, wrap):
    for name in ("agent", "agent.exe"):
        (program := tmp_path / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))"
        )
        program.chmod(0o755)
    variables = {f"WORD{number}": word for number, word in enumerate(WORDS) if word}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        patch.setenv("KEY", "$s3cret")
        printed = windows_commands.shell_command(["agent", *words], variables, {"COPY": "KEY"}, wrap)
        (script := tmp_path / "start.ps1").write_text(printed, encoding="utf-8-sig")
        done = subprocess.run(["pwsh", "-File", script], capture_output=True, check=True)
    arguments, found = json.loads(done.stdout)
    assert arguments == words and len(words) > 5 and ("Start-Process" in printed) == (words == WORDS)
    assert (variables | {"COPY": "$s3cret"}).items() <= found.items()
