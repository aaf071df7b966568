"""Keeps keys, tokens and passwords out of what is printed."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

HIDDEN = "***"
# llama-server reads an underscore as a hyphen. The MCP servers' JSON holds their commands and variables.
FLAG = re.compile(r"--api[-_]key|--hf[-_]token|-hft|--connect[-_]code|--mcp[-_]servers[-_]json")
VARIABLES = ("LLAMA_API_KEY", "HF_TOKEN", "LLAMA_ARG_CONNECT_CODE", "LLAMA_ARG_MCP_SERVERS_JSON")
_NAME = r"(?:api[-_]?key|access[-_]?key|secret(?:[-_]?key)?|password|authorization|(?<![be]os_)token)"
_IN_URLS = (
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(?i)([?&][\w-]*(?:key|token|secret|password|credential|signature|sig)=)[^&\s'\"]+"),
)
_IN_SETTINGS = (
    re.compile(rf'(?i)({_NAME}"\s*:\s*")(?!\{{(?:env|file):)(?:[^"\\]|\\.)+'),  # JSON, less references to a secret
    re.compile(rf"(?is)(^[\w.-]*{_NAME}\s*=)(?!bool:).+"),  # NAME=VALUE, less --override-kv's add_sep_token=bool:
)
_INSIDE_A_WORD = re.compile(rf"""(?:^|[\s='"])(?:{FLAG.pattern})[=\s]+(?:"([^"]+)"|'([^']+)'|(.+?(?=\s+-|$)))""")


def _secrets(command: Sequence[str]) -> Iterator[str]:
    yield from (value for flag, value in pairwise(command) if FLAG.fullmatch(flag))
    yield from ("".join(groups) for word in command for groups in _INSIDE_A_WORD.findall(word))


def _masked(said: str, patterns: Iterable[re.Pattern[str]]) -> str:
    for pattern in patterns:
        said = pattern.sub(rf"\g<1>{HIDDEN}", said)
    return said


def _without(said: str, secrets: Iterable[str]) -> str:
    # A flag takes a list of keys, and argparse quotes with repr.
    forms = {form.strip() for each in secrets for form in (each, repr(each)[1:-1], *each.split(","))} - {""}
    for form in sorted(forms, key=len, reverse=True):
        said = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", HIDDEN, said)
    return said


def urls(said: str) -> str:
    return _masked(said, _IN_URLS)


def word(given: str) -> str:
    """One argument, or a variable's value."""
    return _masked(urls(_without(given, _secrets([given]))), _IN_SETTINGS)


def words(command: Sequence[str]) -> list[str]:
    """By position, so that a key which equals another argument leaves that one as it is."""
    return [HIDDEN if FLAG.fullmatch(before) else word(each) for before, each in pairwise(["", *command])]


def text(said: str, command: Iterable[object] = ()) -> str:
    """A message or a log that may quote the command, or this process's variables."""
    secrets = [*_secrets(list(map(str, command))), *(os.environ.get(name, "") for name in VARIABLES)]
    return _masked(urls(_without(said, secrets)), _IN_SETTINGS[:1])
