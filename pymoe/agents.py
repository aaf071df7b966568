"""How each coding agent is pointed at a server: by flags and variables alone, so that no file of the user's changes."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pymoe import proxies
from pymoe.errors import InputError

KEY_VARIABLE = "LLAMA_API_KEY"
PROVIDER = "pymoe"
PATIENCE_MS = 24 * 3600 * 1000  # a streamed prompt can outlast the agents' five minutes many times over


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    context: int  # of one request
    keyed: bool = False
    vision: bool = False

    @property
    def reply_tokens(self) -> int:
        """Agents compact when less than this is left, and their own 32,000 would leave a small context no room."""
        return min(self.context // 4, 32000)


@dataclass(frozen=True)
class Settings:
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    key_variable: str = KEY_VARIABLE  # the key is in neither of the above, which get printed and show in `ps`


def codex(server: Endpoint) -> Settings:
    provider = {
        "name": PROVIDER,
        "base_url": f"{server.url}/v1",
        "stream_idle_timeout_ms": PATIENCE_MS,
        **({"env_key": KEY_VARIABLE} if server.keyed else {}),
    }
    config = {
        "model": server.model,
        "model_provider": PROVIDER,
        "model_context_window": server.context,
        "web_search": "disabled",  # OpenAI's servers run that tool
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
    }
    # JSON's strings and numbers are TOML's too, but for its surrogate pairs.
    overrides = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items())
    return Settings([word for override in overrides for word in ("-c", override)], proxies.exemptions(server.url))


def opencode(server: Endpoint) -> Settings:
    variable = "OPENCODE_CONFIG_CONTENT"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{server.url}/v1",
            "headerTimeout": PATIENCE_MS,
            "chunkTimeout": PATIENCE_MS,
            **({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.keyed else {}),
        },
        "models": {
            server.model: {
                "limit": {"context": server.context, "output": server.reply_tokens},
                **({"modalities": {"input": ["text", "image"], "output": ["text"]}} if server.vision else {}),
            }
        },
    }
    try:
        config = json.loads(os.environ.get(variable) or "{}")
        config |= dict.fromkeys(("model", "small_model"), f"{PROVIDER}/{server.model}")
        config["provider"] = config.get("provider", {}) | {PROVIDER: provider}
    except (ValueError, TypeError) as error:
        raise InputError(f"{variable} must be a JSON object, for the server's settings to join it") from error
    return Settings(variables={variable: json.dumps(config)} | proxies.exemptions(server.url))


def _claude_exemptions() -> Iterator[str]:
    """NO_PROXY in Claude Code's own settings, which ours replace. A file that does not parse is for it to report."""
    user = Path(os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude"))
    for path in (user / "settings.json", Path(".claude/settings.json"), Path(".claude/settings.local.json")):
        with suppress(OSError, ValueError, AttributeError):
            variables = json.loads(path.read_bytes()).get("env", {})
            yield from (str(value) for name, value in variables.items() if name.lower() == "no_proxy")


def claude(server: Endpoint) -> Settings:
    tiers = ("FABLE", "OPUS", "SONNET", "HAIKU")
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
    route = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        "ANTHROPIC_API_KEY": "",
        # Without a token of ours it asks for a login, or sends the user's own.
        **({} if server.keyed else {"ANTHROPIC_AUTH_TOKEN": "none"}),
        **{f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        **proxies.exemptions(server.url, _claude_exemptions()),
    }
    variables = {
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": server.model for tier in tiers},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_tokens),
        **dict.fromkeys(timeouts, str(PATIENCE_MS)),
        "API_FORCE_IDLE_TIMEOUT": "0",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it opens the prompt, and differs for each conversation
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The user's settings.json outranks the environment, and could send the conversation elsewhere.
    return Settings(["--settings", json.dumps({"env": route})], route | variables, "ANTHROPIC_AUTH_TOKEN")


@dataclass(frozen=True)
class Agent:
    title: str
    package: str  # on npm
    settings: Callable[[Endpoint], Settings]


AGENTS = {
    "codex": Agent("Codex", "@openai/codex", codex),
    "opencode": Agent("opencode", "opencode-ai", opencode),
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", claude),
}
