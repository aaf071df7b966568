"""llama-server's own code, in this process: moe/bind/python/exports.h."""

import ctypes
import json
from functools import cache
from typing import Any

from pymoe import programs, system
from pymoe.errors import Error


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(programs.path(system.library_file("llama-server-impl"))))


def call(name: str, *arguments: object, failure: type[Error] = Error) -> dict[str, Any]:
    function, error = getattr(library(), f"pymoe_{name}"), library().pymoe_server_error
    function.restype = error.restype = ctypes.c_char_p
    if (result := function(*arguments)) is None:
        raise failure(error().decode(errors="replace").strip())
    return json.loads(result.decode(errors="replace"))
