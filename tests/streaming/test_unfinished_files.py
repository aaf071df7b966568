"""Models that a downloader has given their full size, but not yet all their bytes."""

import os

import pytest
from support import TINY, call, call_json, write_hollow

import pymoe
from pymoe.planning import drives


@pytest.fixture(params=["its end", "a piece", "its end, filled with zeros"])
def unfinished(request, tiny, tmp_path):
    whole = tiny.read_bytes()
    half = len(whole) // 2
    with open(path := tmp_path / "model.gguf", "wb") as file:
        file.write(whole[:half])
        if request.param == "a piece":
            file.write(whole[file.seek(200_000, os.SEEK_CUR) :])
        elif "filled" in request.param:
            file.write(bytes(len(whole) - half))
        file.truncate(len(whole))
    return path


@pytest.mark.parametrize("stream", [None, pymoe.Stream(slots="25%")], ids=["resident", "streamed"])
def test_it_is_not_loaded(unfinished, stream):
    with pytest.raises(pymoe.Error, match=r"model\.gguf is incomplete"):
        pymoe.Model(unfinished, stream, "cpu")


def test_its_header_is_enough_to_inspect_and_plan(unfinished):
    assert call_json("inspect", unfinished)["experts"] == TINY["experts"]
    assert call("serve", "--dry-run", "-m", unfinished, "-dev", "none").returncode == 0


def test_doctor_blames_the_file_and_not_its_filesystem(unfinished, tiny):
    found, usual = ({each["name"]: each for each in call_json("doctor", path)["checks"]} for path in (unfinished, tiny))
    assert "is incomplete" in found["model"]["detail"] and "model" not in usual
    assert found["O_DIRECT"]["status"] == usual["O_DIRECT"]["status"]


def test_a_drive_is_not_timed_on_holes(tiny, tmp_path, monkeypatch):
    write_hollow(hollow := tmp_path / "hollow.gguf", TINY | {"ff": 4096})
    call_native, timed = drives.libllama.call, []

    def watch(function, path, *more):
        if function == "measure_drive":
            timed.append((path.parent, len(drives.holes(path))))
        return call_native(function, path, *more)

    monkeypatch.setattr(drives.libllama, "call", watch)
    for path in (tiny, hollow):
        drives.measure(path, seconds=0.01)
    assert timed[0] == (tiny.parent, 0) and (timed[1][0].parent, timed[1][1]) == (tmp_path, 0)
