import getpass
import json
import os
import platform
import re
from dataclasses import replace
from unittest import mock

import pytest
from support import TINY, call, call_json, pymoe_json

from pymoe import programs
from pymoe.doctor import amd, cuda, gpu, isolated, report, storage, trial, twins
from pymoe.models import lookup
from pymoe.native import backends, libllama

EVERY_CHECK = {"drive", "O_DIRECT", "io_uring", "memory", "memlock", "huge pages", "Vulkan", "heaps"}
GIB = 1 << 30
HALO = gpu.Gpu("halo", gpu.INTEGRATED, [64 * GIB], 64 * GIB, 64 * GIB, amd.VENDOR, 0x1586)
RADEON = gpu.Gpu("radeon", gpu.DISCRETE, [16 * GIB], 16 * GIB, 16 * GIB, amd.VENDOR, 0x7550)
INTEL = gpu.Gpu("intel", gpu.INTEGRATED, [8 * GIB], 8 * GIB, 8 * GIB, 0x8086, 0x7D55)
GEFORCE = gpu.Gpu("geforce", gpu.DISCRETE, [12 * GIB], 12 * GIB, 12 * GIB, 0x10DE, 0x2786)


def by_name(result):
    return {row["name"]: row for row in result["checks"]}


def test_doctor_finds_problems_and_gives_fixes(tiny, fault_shim):
    checks = by_name(pymoe_json("doctor", tiny, env={"LD_PRELOAD": str(fault_shim), "FAULT_FILE": "/dev/null"}))
    assert checks["io_uring"]["status"] == "warn" and "seccomp" in checks["io_uring"]["fix"]
    assert set(checks) >= EVERY_CHECK
    cards = [
        gpu.Gpu("card", gpu.DISCRETE, [8 << 30], 8 << 30, 256 << 20),
        gpu.Gpu("apu", gpu.INTEGRATED, [1 << 30], 1 << 30, 1 << 30),
    ]
    assert {row.name for row in gpu.check_gpus(cards, 32 << 30, 64 << 30) if row.fix} == {"resizable BAR", "GTT"}


def test_every_check_runs_without_a_writable_home(tiny):
    checks = by_name(call_json("doctor", env={"XDG_CACHE_HOME": "", "HOME": str(tiny)}))  # which stops root too
    assert set(checks) >= EVERY_CHECK
    assert (
        f"cannot write {tiny}" in checks["cache folder"]["detail"] and "XDG_CACHE_HOME" in checks["cache folder"]["fix"]
    )


def buffering(shard, offsets):
    """As btrfs does with compressed extents: O_DIRECT is accepted, and some reads come from the page cache."""

    def preadv(descriptor, buffers, offset, usual=os.preadv):
        if offset not in offsets or not os.path.samefile(descriptor, shard):
            return usual(descriptor, buffers, offset)
        with open(shard, "rb") as file:
            return usual(file.fileno(), buffers, offset)

    return mock.patch.object(os, "preadv", preadv)


def test_buffering_is_looked_for_among_the_experts_of_every_shard(shards):
    if not storage.reaches_the_drive(shards[0]):
        pytest.skip("the temporary folder's filesystem buffers every read")
    places = storage.expert_places(lookup.inspect(shards[0]))
    with buffering(shards[0], range(4096)):
        assert storage.check_direct(places, accepted=True).status == "ok"
    for shard in shards:
        with buffering(shard, range(shard.stat().st_size // 2, 1 << 40)):
            assert shard.name in storage.check_direct(places, accepted=True).detail
    with buffering(shards[1], range(4096, 1 << 40)):
        assert by_name(call_json("doctor", shards[0]))["O_DIRECT"]["status"] == "warn"


@pytest.mark.parametrize(
    ("version", "status"), [("2.2.7-1", "warn"), (None, "warn"), ("2.3.0-1", "ok"), ("2.10", "ok")]
)
def test_openzfs_is_believed_only_from_2_3(tiny, tmp_path, monkeypatch, version, status):
    if not storage.reaches_the_drive(tiny):  # which is how an old one looks from here
        pytest.skip("the temporary folder's filesystem buffers every read")
    if version:
        (tmp_path / "version").write_text(f"{version}\n")
    monkeypatch.setattr(storage, "filesystem_of", lambda _: "zfs")
    monkeypatch.setattr(storage, "ZFS_VERSION", tmp_path / "version", raising=False)
    found = storage.check_direct([(tiny, 0)], accepted=True)
    assert found.status == status and ("2.3 or later" in found.fix) == (status == "warn")


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """The GPU checks of a machine with 128 GiB. `gtt` and `meminfo` are in GiB, and `files` go over the usual ones."""
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES")
    monkeypatch.setattr(cuda, "read_driver", lambda: None)
    monkeypatch.setattr(libllama, "cuda_devices", list)

    def examine(gpus, gtt=64, meminfo=None, files=None, listed=None):
        figures = {"MemTotal": 128, "MemFree": 100, "Cached": 20, "AnonPages": 7} | (meminfo or {})
        tree = {
            "proc/meminfo": "".join(f"{name}:   {gib << 20} kB\n" for name, gib in figures.items()),
            "proc/sys/kernel/osrelease": "7.0.0-31-generic",
        }
        for i, card in enumerate(each for each in gpus if each.vendor == amd.VENDOR):
            values = {"device": hex(card.device_id), "mem_info_gtt_total": gtt * GIB, "mem_info_gtt_used": 0}
            tree |= {f"sys/class/drm/card{i}/device/{name}": value for name, value in values.items()}
        for name, content in (tree | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(gpu, "list_gpus", lambda: gpus if listed is None else listed)
        return {each.name: each for each in gpu.checks(tmp_path)}

    return examine


@pytest.mark.parametrize(
    ("gpus", "gtt", "detail", "pages"),
    [
        ([HALO], 64, "use 64.0 GiB of 128.0 GiB", 30198988),
        ([HALO], 115, "use 115.0 GiB", None),
        ([RADEON], 64, "pin 64.0 GiB", None),
        ([RADEON], 16, "pin 16.0 GiB", 16777216),
        ([INTEL, RADEON], 64, "pin", None),
        ([HALO, RADEON], 64, "pin", None),
    ],
)
def test_the_gtt_of_the_gpu_that_computes(examine, gpus, gtt, detail, pages):
    found = examine(gpus, gtt)["GTT"]
    assert detail in found.detail
    assert found.fix == (f"add ttm.pages_limit={pages} to the kernel's command line" if pages else "")


def test_the_advice_names_the_parameter_that_counts(examine):
    files = {"sys/module/amdttm/version": 1, "proc/cmdline": "quiet ttm.pages_limit=30000000 amdgpu.gttsize=65536"}
    found = examine([HALO], meminfo={"MemFree": 40}, files=files)
    assert re.search("add amdttm.pages_limit=.*ignores ttm.pages_limit.*remove amdgpu.gttsize", found["GTT"].fix)
    assert "amdttm.page_pool_size" in found["GPU pool"].fix


@pytest.mark.parametrize(
    ("meminfo", "in_use", "status", "detail"),
    [
        ({}, 0, "ok", "1.0 GiB"),
        ({"MemFree": 40}, 0, "warn", "61.0 GiB"),
        ({"MemFree": 40}, 60, "ok", "1.0 GiB"),  # a model is loaded
        ({"MemFree": 40, "GPUReclaim": 60}, 0, "ok", "60.0 GiB"),
    ],
)
def test_the_pool_that_an_earlier_run_left(examine, meminfo, in_use, status, detail):
    files = {"sys/class/drm/card0/device/mem_info_gtt_used": in_use * GIB}
    found = examine([HALO], meminfo=meminfo, files=files)["GPU pool"]
    assert found.status == status and re.search(rf"\b{detail}", found.detail)


@pytest.mark.parametrize(
    ("kernel", "value", "status", "detail"),
    [
        ("7.0.0-31-generic", "", "warn", " 2 s"),
        ("7.0.0-31-generic", "0", "warn", " 2 s"),
        ("6.12.48+deb13-amd64", "", "ok", " 10 s"),
        ("6.12.48+deb13-amd64", "60000,500", "warn", " 0.5 s"),
        ("7.1.4", "20000", "ok", " 20 s"),
        ("7.1.4", "10000,60000,2000,2000", "ok", " 10 s"),
        ("7.1.4", "-1,0", "warn", " 2 s"),
        ("7.1.4", "-1", "ok", " off"),
    ],
)
def test_the_lockup_timeout(examine, kernel, value, status, detail):
    files = {"proc/sys/kernel/osrelease": kernel, "sys/module/amdgpu/parameters/lockup_timeout": value}
    found = examine([RADEON], files=files)["GPU timeout"]
    assert found.status == status and found.detail.startswith("amdgpu.lockup_timeout") and found.detail.endswith(detail)


def test_an_integrated_gpu_listed_first(examine, monkeypatch):
    assert "GGML_VK_VISIBLE_DEVICES=1," in examine([HALO, GEFORCE])["device order"].fix
    assert examine([RADEON, INTEL])["device order"].status == "ok"
    assert "device order" not in examine([INTEL, GEFORCE])  # both import host memory
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1")
    assert not {"device order", "GTT"} & set(examine([HALO, GEFORCE]))


def test_a_card_that_mesa_does_not_know(examine):
    assert "AMD driver" not in examine([RADEON])
    assert "1002:7550" in examine([RADEON], listed=[])["AMD driver"].detail


def test_other_machines_hear_nothing_of_amdgpu(examine):
    assert set(examine([GEFORCE], meminfo={"MemFree": 10})) == {"CUDA", "Vulkan", "heaps", "resizable BAR"}


def test_a_gpu_that_the_build_cannot_use(examine, tmp_path, monkeypatch):
    def on_the_bus(place, *values):
        names = (f"sys/bus/pci/devices/{place}/{name}" for name in ("class", "vendor", "device"))
        return dict(zip(names, map(hex, values), strict=True))

    monkeypatch.setattr(programs, "folder", lambda: tmp_path)
    no_gpus = on_the_bus("a", 0x030000, 0x1234, 0x1111) | on_the_bus("b", 0x020000, 0x8086, 0x100E)
    assert examine([replace(INTEL, kind=gpu.SOFTWARE)], files=no_gpus)["Vulkan"].status == "ok"
    with_driver = examine([GEFORCE])["Vulkan"]
    without = examine([], files=on_the_bus("c", 0x030200, 0x10DE, 0x2786))["Vulkan"]
    assert "cannot use this machine's GPU (geforce)" in with_driver.detail and "(NVIDIA 10de:2786)" in without.detail
    assert with_driver.fix == without.fix == "rebuild with pip install -C cmake.define.PYMOE_VULKAN=ON ."


RTX, GTX = cuda.Card("RTX 4070", (8, 9)), cuda.Card("GTX 1080", (6, 1))


@pytest.mark.parametrize(
    ("driver", "library", "detail", "fix"),
    [
        (None, None, "no libcuda.so.1", "driver, 580 or later"),
        (cuda.Driver(12080, [RTX]), None, "CUDA 12.8, not 13", "driver, 580 or later"),
        (cuda.Driver(13000, [], "no CUDA-capable device"), None, "no CUDA-capable device", "nvidia-smi"),
        (cuda.Driver(13000, [GTX]), None, "GTX 1080 is older", ""),
        (cuda.Driver(13000, [RTX, GTX]), None, "GTX 1080 is older", "CUDA_VISIBLE_DEVICES"),
        (cuda.Driver(13000, [RTX]), None, "lacks the CUDA back end", '--find-links dist "pymoe-stream[cuda]"'),
        (cuda.Driver(13000, [RTX]), b"not a library", "does not load: ", "--force-reinstall"),
    ],
)
def test_what_cuda_lacks(examine, tmp_path, monkeypatch, driver, library, detail, fix):
    monkeypatch.setattr(cuda, "read_driver", lambda: driver)
    monkeypatch.setattr(programs, "folder", lambda: tmp_path)
    if library:
        (tmp_path / "libggml-cuda.so").write_bytes(library)
    found = examine([GEFORCE])["CUDA"]
    assert detail in found.detail and fix in found.fix and (found.status == "warn") == bool(fix)
    assert str(tmp_path) not in found.public


def test_a_card_on_cuda_needs_no_vulkan(examine, monkeypatch):
    assert "CUDA" not in examine([INTEL])
    monkeypatch.setattr(cuda, "read_driver", lambda: cuda.Driver(13000, [RTX]))
    monkeypatch.setattr(libllama, "cuda_devices", lambda: ["CUDA0"])
    for listed in ([], [GEFORCE]):
        (found,) = examine(listed).values()
        assert (found.status, found.detail) == ("ok", "RTX 4070 as CUDA0, which is the default")
    assert "Vulkan" in examine([INTEL, GEFORCE])


def test_serve_mentions_cuda_only_to_an_nvidia_card_without_it(monkeypatch):
    monkeypatch.setattr(backends, "gpus_on_the_bus", lambda: ["NVIDIA 10de:2786"])
    assert "CUDA is not in use" in backends.hints(lambda: [])[0]
    assert not backends.hints(lambda: ["CUDA0"])
    monkeypatch.setattr(backends, "gpus_on_the_bus", lambda: ["AMD 1002:7550"])
    assert not backends.hints(lambda: pytest.fail("the drivers were started"))


@pytest.fixture
def brief(monkeypatch):
    """A report of a tiny model on the CPU, without the drive's timing."""
    for name, value in {"GEOMETRY": TINY, "PROMPT": 8, "DECODE": 4}.items():
        monkeypatch.setattr(report, name, value)
    monkeypatch.setattr(libllama, "devices", lambda: {"CPU": None})
    monkeypatch.setattr(storage, "checks", lambda *_: [])


def test_a_report_has_results_and_no_names(brief, tiny, tmp_path):
    private = {"XDG_CACHE_HOME": f"{tiny}/Ada Lovelace", "ONEBIT_MOE_SUBST": "1"}  # not writable; not to be honoured
    printed = call_json("doctor", "--report", tmp_path / "report.json", env=private)
    text = (tmp_path / "report.json").read_text()
    written = json.loads(text)
    (result,) = written["trials"]
    assert written["format"] == 1 and written["exact"] and result["stats"]["evictions"] > 0
    assert min(*result["resident"].values(), *result["streamed"].values()) > 0
    assert "llvmpipe Mesa" in text
    assert "Lovelace" in by_name(printed)["cache folder"]["detail"] and "cache folder" in by_name(written)
    assert "Lovelace" not in text and not re.search(r"(?<!\w)/", text)


def test_a_crash_is_a_result(brief, tiny, tmp_path, monkeypatch):
    driver = tmp_path / "python"
    driver.write_text('#!/bin/sh\necho "device lost in $3" >&2\nkill -SEGV $$\n')
    driver.chmod(0o755)
    monkeypatch.setattr(isolated.sys, "executable", str(driver))
    done = call("doctor", tiny, "--report", tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 1 and "FAILED" in done.stdout and not written["exact"]
    assert written["trials"][0]["error"] == "Segmentation fault\ndevice lost in <path>"
    assert list((tmp_path / "cache/pymoe").iterdir()) == []


def test_a_report_has_each_cards_comparison_with_the_cpu(brief, tiny, tmp_path, monkeypatch):
    same = {"device": "CUDA0", "type": "q4_K", "columns": 256, "rows": 8, "results": 64, "differing": 0, "tokens": 8}
    compared = [same, same | {"type": "q5_0", "differing": 3, "tokens": 0}]
    answer = json.dumps({"cpu_twin": compared})
    driver = tmp_path / "python"
    driver.write_text(f"#!/bin/sh\n[ $3 = CUDA0 ] && echo '{answer}' && exit\necho lost in /a/b >&2\nkill -SEGV $$\n")
    driver.chmod(0o755)
    monkeypatch.setattr(isolated.sys, "executable", str(driver))
    monkeypatch.setattr(report, "run_trials", lambda: [trial.Trial("CUDA0", exact=True)])

    def run_on(*devices):
        monkeypatch.setattr(libllama, "cuda_devices", lambda: list(devices))
        done = call("doctor", tiny, "--report", tmp_path / "report.json")
        written = json.loads((tmp_path / "report.json").read_text())
        assert written["exact"] and written["format"] == 1 and written["cpu_twin"] == compared
        assert "with CUDA0's; the same bits: q4_K; different, so uploaded: q5_0\n" in done.stdout
        return done.returncode, written["cpu_twin_errors"], "CUDA1's FAILED" in done.stdout

    assert run_on("CUDA0") == (0, {}, False)
    assert run_on("CUDA0", "CUDA1") == (1, {"CUDA1": "Segmentation fault\nlost in <path>"}, True)


def test_only_a_cuda_card_has_a_twin():
    assert isolated.ask(twins.__name__, "CPU", timeout_s=60) == {"cpu_twin": []}


def test_a_trial_sees_different_logits(tiny, other_tiny, monkeypatch):
    def stream_another(path, stream, *rest, usual=trial.Model, **options):
        return usual(other_tiny if stream else path, stream, *rest, **options)

    monkeypatch.setattr(trial, "Model", stream_another)
    assert not trial.compare(str(tiny), "CPU", 8, 4).exact


def test_messages_lose_their_paths_and_names(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    said = f"no /home/Ada Lovelace\nradv/amdgpu: '/mnt/my disk/a.gguf' lost\n{getpass.getuser()}@{platform.node()}"
    assert report.anonymous(said) == "no <path>\nradv/amdgpu: '<path> lost\n<name>@<name>"


@pytest.mark.parametrize("name", ["model.gguf", "missing/report.json", "."])
def test_a_report_needs_a_file_of_its_own(brief, tiny, tmp_path, name):
    (tmp_path / "model.gguf").write_text("GGUF")
    assert call("doctor", tiny, "--report", tmp_path / name).returncode == 2
    assert (tmp_path / "model.gguf").read_text() == "GGUF"
