"""Run mixture-of-experts models that do not fit in memory, with the resident model's exact logits."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from pymoe import system  # noqa: F401 (on Windows, that lifts the limit on a path's length)
from pymoe.errors import Error, InputError

if TYPE_CHECKING:
    from pymoe.api.model import Model
    from pymoe.api.reply import Reply, ToolCall
    from pymoe.api.stats import Stats
    from pymoe.api.stream import Stream

# Run from the checkout, this source shadows the installed package, which has the native build.
__path__ = extend_path(__path__, __name__)

__all__ = ["Error", "InputError", "Model", "Reply", "Stats", "Stream", "ToolCall"]
_HOMES = {"Model": "model", "Reply": "reply", "Stats": "stats", "Stream": "stream", "ToolCall": "reply"}


# On first use, so that the llama-server launcher does not wait for numpy.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pymoe' has no attribute {name!r}")
    return getattr(import_module(f"pymoe.api.{_HOMES[name]}"), name)
