"""Generate the ctypes bindings: generate_bindings.py OUT LIBRARY,... INCLUDE_DIR... -- HEADER..."""

import re
import subprocess
import sys
from pathlib import Path

# ctypesgen searches the system for libraries, and could find another llama.cpp. On Windows a library does not answer
# for those that it uses, so each is asked.
LOADER = """
import os as _os

class _Library:
    def __init__(self):
        self.all = [ctypes.CDLL(_os.path.join(_os.path.dirname(__file__), name)) for name in LIBRARIES]
        self.library = self.all[0]

    def has(self, name, convention="cdecl"):
        return any(hasattr(each, name) for each in self.all)

    def get(self, name, convention="cdecl"):
        return next(getattr(each, name) for each in self.all if hasattr(each, name))

_libs = {"llama": _Library()}
"""


def main(out: Path, libraries: list[str], includes: list[str], headers: list[str]) -> None:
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
    loader = LOADER.replace("LIBRARIES", repr(libraries))
    text, count = re.subn(r"(?s)# End preamble.*# End libraries", lambda _: loader, out.read_text())
    # It exits with 0 after a parse error.
    missing = [name for name in ("llama_decode", "ggml_mul_mat_id", "pymoe_replay") if f'get("{name}"' not in text]
    if count != 1 or missing:
        out.unlink()
        sys.exit(f"ctypesgen did not generate usable bindings; missing: {missing or 'its loader section'}")
    # The headers are read as Linux's, and on Windows a long has 32 bits.
    out.write_text(re.sub(r"(?m)^(__u?int64_t = c_u?)long\b", r"\1int64", text))


if __name__ == "__main__":
    divider = sys.argv.index("--")
    main(Path(sys.argv[1]), sys.argv[2].split(","), sys.argv[3:divider], sys.argv[divider + 1 :])
