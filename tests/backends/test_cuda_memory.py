"""A server whose card another program fills. It needs a card: see docs/dev/testing.md."""

import ctypes
import threading
from contextlib import contextmanager, suppress

import pytest
from support import HAS_CUDA, ask, pymoe_serve, tokens_for, write_hollow

from pymoe.lab.samples import synthetic
from pymoe.system.http_client import StatusError

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="there is no CUDA device")

GEOMETRY = synthetic.GEOMETRIES["qwen3-30b"] | {"layers": 4, "vocab": 4096}
FLAGS = ["-dev", "CUDA0", "-c", 16384, "-ub", 2048, "-b", 8192, "--prompt-store", 0, "--cache-ram", 0]
PROMPT = tokens_for(8000, 4096)
LENGTHS = (1, 7, 40, 300, 8000)  # each has kernels of its own, which are loaded at their first use


def ask_for(server, length):
    return ask(server, PROMPT[:length], 20, cache_prompt=False)


class Hog:
    def __init__(self):
        self.driver, self.context, self.taken = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
        assert self.driver.cuInit(0) == self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0) == 0

    def free_bytes(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.driver.cuCtxSetCurrent(self.context)
        assert self.driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return free.value

    def leave(self, size):
        for piece in (1 << 30, 32 << 20, 2 << 20):
            while self.free_bytes() >= size + piece:
                if self.driver.cuMemAlloc_v2(ctypes.byref(address := ctypes.c_uint64()), ctypes.c_size_t(piece)):
                    break
                self.taken.append(address)

    def give_back(self):
        self.driver.cuCtxSetCurrent(self.context)
        while self.taken:
            self.driver.cuMemFree_v2(self.taken.pop())

    @contextmanager
    def taking_all_that_comes_free(self):
        def take():
            while not done.is_set():
                self.leave(0)

        done, thread = threading.Event(), threading.Thread(target=take)
        self.leave(0)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.give_back()


@pytest.fixture
def hog():
    yield (hog := Hog())
    hog.give_back()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    synthetic.write(path := tmp_path_factory.mktemp("wide") / "model.gguf", GEOMETRY)
    return path


@pytest.fixture(
    scope="module", params=[["--moe-slots", "10%"], ["--moe-slots", "60%"], ["-ctk", "q8_0", "-ctv", "q8_0"]], ids=str
)
def flags_and_answers(request, model):
    flags = ["-m", model, *FLAGS, *request.param]
    with pymoe_serve(model.parent, flags) as server:
        return flags, {length: ask_for(server, length) for length in LENGTHS}


def test_what_a_long_prompt_needs_was_taken_at_load(flags_and_answers, hog, tmp_path):
    flags, expected = flags_and_answers
    with pymoe_serve(tmp_path, flags) as server:
        hog.leave(0)
        assert ask_for(server, 8000) == expected[8000]


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[::-1]], ids=["short first", "long first"])
def test_an_allocation_that_fails_costs_only_its_request(flags_and_answers, hog, tmp_path, lengths):
    flags, expected = flags_and_answers
    with pymoe_serve(tmp_path, flags) as server:
        with hog.taking_all_that_comes_free():
            for length in lengths:
                with suppress(StatusError):
                    assert ask_for(server, length) == expected[length]
        assert "the device ran out of memory" in server.log() or "no room" in server.log()
        assert {length: ask_for(server, length) for length in LENGTHS} == expected


@pytest.mark.parametrize("target_mib", [128, 2048])
def test_fit_target_stays_free(hog, tmp_path, target_mib):
    write_hollow(path := tmp_path / "model.gguf", GEOMETRY | {"layers": 24})
    hog.leave(7 << 30)
    with pymoe_serve(tmp_path, ["-m", path, *FLAGS, "--fit-target", target_mib]) as server:
        server.complete(PROMPT, 20)
        print(free_mib := hog.free_bytes() >> 20)
    assert target_mib - 64 <= free_mib <= target_mib + 512
