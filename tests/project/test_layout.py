"""The rules of docs/dev/architecture.md's table, each with a line that breaks it."""

import re
import subprocess

import pytest
from support import DEVICES, ROOT

from pymoe import programs

MOE = ROOT / "moe"
ENGINE = [f"engine/{name}" for name in ("base", "os", "io", "cache", "predict", "stream", "plan")]
MAY_INCLUDE = {folder: ENGINE[:rank] for rank, folder in enumerate(ENGINE)} | {
    "include": [],
    "platform": ENGINE[:2],
    "conversations": ENGINE,
    "cluster": ENGINE,
    "lab": ENGINE,
    "backends": ["include", "platform", *ENGINE],
    "bind": ["include", "platform", "conversations", "cluster", "lab", "backends/cpu", "backends/described.h", *ENGINE],
}
SEE_UPSTREAM = ("include", "backends", "bind")
PORTABLE_HEADERS = r"\w+|string\.h|immintrin\.h|xxhash\.h|nlohmann/json\.hpp|[\w-]+\.cpp"
SYSTEM_CALLS = (
    r"(?<![\w>])::(open|close|read|write|stat|send|recv)\(|\"/(proc|sys|dev|tmp)\b|__linux__|__unix__|_WIN(32|64)|__MINGW|_MSC_VER|fstream\b"
    r"|\b(fs|filesystem)::(?!(u8)?path\b)|\bstd::(thread\b(?!::id)|async|this_thread::sleep)|\berrno\b"
    r"|(?<![\w.>])(fopen|get(env|pid|rlimit)|setenv|p(read|write)|f?stat|m(map|unmap|advise|lock)|fsync|fcntl|ioctl"
    r"|sys(conf|call)|u?sleep|socket|setsockopt|sigaction|dl(open|sym)|(pthread|sched|posix|io_uring)_\w+)\("
)
GPU_APIS = r"(?i)\b(vk|vulkan|cuda|hip|rocm|metal|amdgpu)\b|_(vk|vulkan|cuda)\b|\b(vk|cuda)_|\bVk[A-Z]"
# A released JSON key.
GPU_WORDS_ALLOWED = {"bind/llama/plan/plan_json.cpp": 'each("amdgpu", gpu.watchdog);'}
# The C interface, whose callers have no argument to pass these in, and a buffer that carries nothing between calls.
THREAD_LOCALS_ALLOWED = ("bind/api/", "backends/cpu/repack.cpp")


def folder_of(name):
    return next(folder for folder in MAY_INCLUDE if name.startswith(folder + "/"))


def broken_rules(name, line):
    folder, code = folder_of(name), line.split("//")[0].strip()
    if included := re.match(r'#include "(.*)"', code):
        header = included[1]
        if not (MOE / header).exists():
            if folder not in SEE_UPSTREAM:
                yield "upstream's header"
        elif not header.startswith((folder, *MAY_INCLUDE[folder])):
            yield "include order"
        if (
            header.startswith("platform/")
            and header != "platform/platform.h"
            and folder not in ("platform", "backends")
        ):
            yield "system"
    if folder != "platform":
        bracketed = re.match(r"#include <(.*)>", code)
        if (bracketed and not re.fullmatch(PORTABLE_HEADERS, bracketed[1])) or re.search(SYSTEM_CALLS, code):
            yield "system"
    if folder not in ("platform", "backends") and re.search(GPU_APIS, code) and GPU_WORDS_ALLOWED.get(name) != code:
        yield "device"
    if "thread_local" in code and not name.startswith(THREAD_LOCALS_ALLOWED):
        yield "hidden argument"


def test_the_sources_keep_the_layout():
    sources = [
        path for path in MOE.rglob("*") if path.suffix in (".h", ".cpp", ".cu") and MOE / "tests" not in path.parents
    ]
    assert {folder_of(str(path.relative_to(MOE))) for path in sources} == set(MAY_INCLUDE)
    broken = [
        f"{path.relative_to(MOE)}:{number}: {rule}: {line.strip()}"
        for path in sources
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for rule in broken_rules(str(path.relative_to(MOE)), line)
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("name", "line", "rule"),
    [
        ("engine/io/x.cpp", '#include "engine/cache/cache.h"', "include order"),
        ("engine/io/x.cpp", '#include "platform/platform.h"', "include order"),
        ("bind/llama/x.cpp", '#include "backends/vulkan/hooks.h"', "include order"),
        ("conversations/x.cpp", '#include "llama.h"', "upstream's header"),
        ("cluster/x.h", '#include "ggml-rpc.h"', "upstream's header"),
        ("bind/server/x.cpp", "#include <unistd.h>", "system"),
        ("bind/server/x.cpp", "const int file = ::open(path, 0);", "system"),
        ("conversations/x.cpp", "std::filesystem::remove(path);", "system"),
        ("engine/plan/x.cpp", 'text_of("/proc/meminfo");', "system"),
        ("bind/llama/x.cpp", 'const char* plan = getenv("PYMOE_PLAN");', "system"),
        ("cluster/x.cpp", "std::thread beat(send);", "system"),
        ("engine/io/x.cpp", "#ifdef _WIN32", "system"),
        ("bind/server/x.cpp", "#include <windows.h>", "system"),
        ("bind/ggml/x.cpp", 'if (name == "Vulkan") limit = 1;', "device"),
        ("bind/llama/x.cpp", "ggml_backend_is_cuda(backend);", "device"),
        ("bind/llama/x.cpp", "thread_local int batch;", "hidden argument"),
    ],
)
def test_each_rule_can_be_broken(name, line, rule):
    assert rule in broken_rules(name, line)


def test_only_named_files_reach_private_members():
    cmake = "\n".join(
        path.read_text() for path in (ROOT / "CMakeLists.txt", MOE / "CMakeLists.txt", *ROOT.glob("cmake/*.cmake"))
    )
    (function,) = re.findall(r"(?s)function\(reach_private .*?endfunction", cmake)
    assert "set_property(SOURCE" in function
    assert cmake.count("-fno-access-control") == function.count("-fno-access-control") == 1
    named = [name for files in re.findall(r"reach_private\(\S+ (.*?)\)", cmake, re.S) for name in files.split()]
    assert named
    assert [name for name in named if not (MOE / "bind" / name).is_file()] == []


@pytest.mark.parametrize("device", DEVICES)
def test_a_bare_ggml_graph_streams_without_libllama(tmp_path, device):
    program = programs.folder() / "stream-without-llama"
    assert "libllama" not in subprocess.check_output(["ldd", program], text=True)
    printed = subprocess.check_output([program, tmp_path / "weights", device], text=True)
    assert f"slots on {device}" in printed
    assert int(printed.split()[-1]) > 0  # evictions
