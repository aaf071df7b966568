"""After ci/test: the fork, with no variable set, gives unpatched upstream's logits bit for bit.

python ci/checks/check_upstream.py [DEVICE], where DEVICE is CPU or a real GPU such as CUDA0 or Vulkan0.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pymoe import programs
from pymoe.lab.samples import granite, hybrid, synthetic
from pymoe.models import lookup

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("PYMOE_BUILD_DIR", ROOT / "build"))
FOLDER = BUILD / "unpatched"
LIBRARIES = FOLDER / "build/bin"
PRINTER = FOLDER / "print-logits"
FIXED = {("synthetic-window", "shared context")}  # upstream's faults, which docs/dev/fork.md lists


def run(*command: object, **variables: str) -> str:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("ONEBIT_MOE_")}
    return subprocess.check_output(list(map(str, command)), text=True, env=clean | variables)


def build_upstream(vulkan: bool, cuda: bool) -> None:
    """With the fork's own options, and only the kernels that it has."""
    source = FOLDER / "source"
    source.mkdir(parents=True, exist_ok=True)
    run("git", "-C", ROOT / "vendor/llama.cpp", "archive", "upstream", "-o", FOLDER / "source.tar")
    run("tar", "-xf", FOLDER / "source.tar", "-C", source)
    names = r"GGML_\w+:BOOL|BUILD_SHARED_LIBS:BOOL|Vulkan_\w+:\w*PATH|CMAKE_BUILD_TYPE:STRING|CMAKE_CUDA_COMPILER:\w+"
    kept = rf"(?m)^((?:{names})=.*)$"
    options = [f"-D{line}" for line in re.findall(kept, (BUILD / "wheel/CMakeCache.txt").read_text())]
    options += [f"-DGGML_VULKAN={vulkan}", "-DLLAMA_BUILD_COMMON=OFF", "-DLLAMA_BUILD_APP=OFF", "-DGGML_CCACHE=ON"]
    options += [f"-DGGML_CUDA={cuda}", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    kernels = [path.stem[3:] for path in programs.folder().glob("libggml-cpu*.so")]
    print("Building upstream's libllama", file=sys.stderr)
    # In two steps, since llama would depend on every set of kernels.
    for cpu, targets in (("OFF", ["llama", *["ggml-vulkan"] * vulkan, *["ggml-cuda"] * cuda]), ("ON", kernels)):
        step = [f"-DGGML_CPU={cpu}", f"-DGGML_CPU_ALL_VARIANTS={cpu}"]
        run("cmake", "-S", source, "-B", FOLDER / "build", "-G", "Ninja", *options, *step)
        run("cmake", "--build", FOLDER / "build", "--target", *targets)
    headers = [f"-I{source}/include", f"-I{source}/ggml/include"]
    linked = [f"-L{programs.folder()}", "-lllama", "-lggml", "-lggml-base"]  # the fork's have no version in their names
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations"]  # llama_batch, as most programs use
    run(
        "c++",
        "-std=c++17",
        *warnings,
        *headers,
        ROOT / "tests/support/programs/print_logits.cpp",
        *linked,
        "-o",
        PRINTER,
    )


def write_models(folder: Path) -> list[Path]:
    subprocess.run([programs.path("write-architectures"), "-o", folder, "-s", "1"], check=True, capture_output=True)
    # refact's loader accepts expert tensors, but its graph has no router.
    models = [
        path for path in folder.glob("*-moe.gguf") if lookup.inspect(path)["layers"] and path.stem != "refact-moe"
    ]
    tiny = synthetic.GEOMETRIES["tiny"]
    synthetic.write(folder / "synthetic-plain.gguf", tiny)
    synthetic.write(folder / "synthetic-window.gguf", tiny, window=64)
    hybrid.write(folder / "synthetic-hybrid.gguf", tiny, table_bytes=32 << 20)
    return sorted([*models, *folder.glob("synthetic-*.gguf")])


def hashes_of(libraries: Path, device: str, models: list[Path]) -> dict[tuple[str, str], str]:
    assert f"{libraries}/libllama.so" in run("ldd", PRINTER, LD_LIBRARY_PATH=str(libraries))
    lines = run(PRINTER, libraries, device, *models, LD_LIBRARY_PATH=str(libraries)).splitlines()
    return {(Path(path).stem, workload): value for path, workload, value in (line.split("\t") for line in lines)}


def compare(device: str, real_models: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = write_models(Path(folder)) + real_models
        ours, theirs = (hashes_of(libraries, device, models) for libraries in (programs.folder(), LIBRARIES))
    assert ours.keys() == theirs.keys() and len(ours) > len(models) > 50
    different = {case for case in ours if ours[case] != theirs[case]}
    print(f"{device}: {len(ours) - len(different)} of {len(ours)} runs of {len(models)} models equal upstream's.")
    for model, workload in sorted(different | FIXED):
        verdict = "UNEXPECTED" if (model, workload) in different ^ FIXED else "as listed"
        print(f"{model}, {workload}: {'differs' if (model, workload) in different else 'equal'}, {verdict}")
    sys.exit(different != FIXED)


if __name__ == "__main__":
    chosen = sys.argv[1] if sys.argv[1:] else "CPU"
    build_upstream(vulkan=chosen.startswith("Vulkan"), cuda=chosen.startswith("CUDA"))
    compare(chosen, [granite.fetch()])
