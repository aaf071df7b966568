"""The names by which a server's clients know its models."""

import json
import logging
import re
from pathlib import Path

from pymoe.models import installed, lookup
from pymoe.terminal.display import printable

log = logging.getLogger("pymoe")


def id_of(model: str, fetched: lookup.Fetched) -> str:
    """`model` is what the user wrote. A comma would end llama-server's alias."""
    name = fetched.name or (model if lookup.parse(model) else id_of_file(fetched.path))
    return name.replace(",", "-").strip() or "model"


def id_of_file(path: Path) -> str:
    if path.name.startswith("sha256-"):  # one of Ollama's
        return next((each.name for each in installed.models() if each.path == path.absolute()), path.name[:19])
    return re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", path.name)


def installed_variable() -> dict[str, str]:
    """LM Studio's and Ollama's models, for a router: see moe/bind/server/config/installed.cpp."""
    listed = []
    for model in installed.models():
        adapters = ",".join(map(str, model.adapters))
        options = {"model": model.path, "mmproj": model.projector, "lora": adapters, "tags": model.program}
        entry = {"name": model.name, "aliases": model.aliases, "options": {k: str(v) for k, v in options.items() if v}}
        try:
            json.dumps(entry, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            log.warning("pymoe: the router leaves out %s, whose path is not UTF-8", printable(model.name))
        else:
            listed.append(entry)
    return {"PYMOE_INSTALLED": json.dumps(listed)} if listed else {}
