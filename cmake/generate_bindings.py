"""Generate the ctypes bindings from the patched headers: generate_bindings.py OUT INCLUDE_DIR... -- HEADER..."""

import re
import subprocess
import sys
from pathlib import Path

# ctypesgen searches the system for libraries, and could find another llama.cpp.
LOADER = """
import os as _os

class _Library:
    def __init__(self):
        self.library = ctypes.CDLL(_os.path.join(_os.path.dirname(__file__), "libllama.so"))

    def has(self, name, convention="cdecl"):
        return hasattr(self.library, name)

    def get(self, name, convention="cdecl"):
        return getattr(self.library, name)

_libs = {"llama": _Library()}
"""


def main(out: Path, includes: list[str], headers: list[str]) -> None:
    command = [
        sys.executable,
        "-c",
        "from ctypesgen.main import main; main()",
        "--cpp",
        "cc -E -std=c11",
        "-l",
        "llama",
    ]
    command += ["--no-macro-warnings", "-o", str(out), *(f"-I{folder}" for folder in includes), *headers]
    subprocess.run(command, check=True, capture_output=True)
    text, count = re.subn(r"(?s)# End preamble.*# End libraries", lambda _: LOADER, out.read_text())
    # It exits with 0 after a parse error.
    missing = [name for name in ("llama_decode", "ggml_mul_mat_id", "pymoe_replay") if f'get("{name}"' not in text]
    if count != 1 or missing:
        out.unlink()
        sys.exit(f"ctypesgen did not generate usable bindings; missing: {missing or 'its loader section'}")
    out.write_text(text)


if __name__ == "__main__":
    divider = sys.argv.index("--")
    main(Path(sys.argv[1]), sys.argv[2:divider], sys.argv[divider + 1 :])
