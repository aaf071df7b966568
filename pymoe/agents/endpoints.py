"""What an agent must know of a served model, asked of a server that runs one or of a router."""

import json
import sys
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from pymoe.errors import Error, InputError
from pymoe.serving import server_client
from pymoe.terminal.display import printable

NOT_OURS = "is it pymoe serve?"
NOT_ON_DISK = ("downloading", "incomplete")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    context: int  # of one request
    keyed: bool = False
    vision: bool = False
    small: "Endpoint | None" = None  # another model of the same router, for side tasks
    swaps: bool = False  # the router holds only one of the two at a time

    @property
    def reply_tokens(self) -> int:
        """Agents compact when less than this is left, and their own 32,000 would leave a small context no room."""
        return min(self.context // 4, 32000)

    @property
    def models(self) -> list["Endpoint"]:
        return [self, self.small] if self.small else [self]


@dataclass(frozen=True)
class _Listed:
    name: str
    aliases: list[str]
    state: str


class _Server:
    def __init__(self, url: str, key: str | None) -> None:
        self.address, self.key = server_client.address_of(url), key

    def get(self, route: str, timeout: float | None = 10) -> Any:
        advice = ". Start pymoe serve, or give --url"
        return json.loads(server_client.get(self.address, route, self.key, NOT_OURS, advice, timeout))

    def listed(self) -> list[_Listed]:
        models = (
            _Listed(str(each["id"]), list(each.get("aliases") or ()), each.get("status", {}).get("value", "loaded"))
            for each in self.get("/v1/models")["data"]
        )
        return [model for model in models if model.state not in NOT_ON_DISK]

    def endpoint(self, name: str, props: Any) -> Endpoint:
        context = int(props["default_generation_settings"]["n_ctx"])
        if context <= 0:
            raise Error(f"{self.address} routes to several models, and gives no context for one: {NOT_OURS}")
        return Endpoint(self.address, name, context, bool(self.key), bool(props.get("modalities", {}).get("vision")))

    def unknown(self, name: str, listed: list[_Listed]) -> InputError:
        return InputError(printable(f"{self.address} has no model {name!r}. It has: {_names(listed)}"))


def _names(listed: list[_Listed]) -> str:
    return ", ".join(model.name for model in listed) or "none"


def _find(name: str, listed: list[_Listed]) -> _Listed | None:
    return next((model for model in listed if name in (model.name, *model.aliases)), None)


def _of_one_model(server: _Server, props: Any, names: list[str]) -> Endpoint:
    """It would answer to any name, and so hide a mistake."""
    endpoint = server.endpoint(str(props["model_alias"]), props)
    for name in names:
        if name not in (endpoint.model, props.get("model_path")) and not _find(name, listed := server.listed()):
            raise server.unknown(name, listed)
    return endpoint


def _load(server: _Server, router: Any, name: str, listed: list[_Listed]) -> Endpoint:
    """A model's context is planned as it loads, so nothing else tells it. A router may know unlisted names."""
    known = _find(name, listed)
    if known and known.state not in ("loaded", "sleeping"):
        if known.state != "loading" and not router.get("models_autoload", True):
            advice = "load it with POST /models/load, or serve without --no-models-autoload"
            raise Error(printable(f"{name} is not loaded, and {server.address} loads nothing on demand: {advice}"))
        print(printable(f"pymoe: waiting for {name} to load, to learn its context"), file=sys.stderr, flush=True)
    try:
        props = server.get(f"/props?model={quote(name, safe='')}", timeout=None)
    except server_client.Refused as error:
        if not known and error.status in (400, 404):
            raise server.unknown(name, listed) from error
        raise Error(printable(f"{name} did not load: {error.said or error}")) from error
    return server.endpoint(name, props)


def _of_router(server: _Server, router: Any, model: str | None, small_model: str | None) -> Endpoint:
    listed = server.listed()
    if model is None:
        if not listed:
            raise Error(f"{server.address} is a router that has no models")
        if len(listed) > 1:
            raise InputError(printable(f"{server.address} has several models. Give --model one of: {_names(listed)}"))
        model = listed[0].name
    model, small_model = (
        known.name if (known := _find(name, listed)) else name for name in (model, small_model or model)
    )
    swaps = small_model != model and router.get("max_instances") == 1
    # A name that may be a mistake goes ahead of a long load, and the main model is the one to stay in memory.
    order = dict.fromkeys((small_model, model) if swaps else (model, small_model))
    loaded = {name: _load(server, router, name, listed) for name in sorted(order, key=lambda n: bool(_find(n, listed)))}
    return replace(loaded[model], small=loaded[small_model] if small_model != model else None, swaps=swaps)


def ask_server(url: str, key: str | None, model: str | None, small_model: str | None) -> Endpoint:
    """A router loads the models, and this waits for it."""
    server = _Server(url, key)
    try:
        props = server.get("/props")
        if props.get("role") == "router":
            return _of_router(server, props, model, small_model)
        return _of_one_model(server, props, [name for name in (model, small_model) if name is not None])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{server.address} does not name its model and context: {NOT_OURS}") from error
