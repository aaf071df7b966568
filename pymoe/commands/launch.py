import argparse
import os
import sys
import time

from pymoe import system
from pymoe.agents.endpoints import ask_server
from pymoe.agents.setups import AGENTS, KEY_VARIABLE
from pymoe.commands import Result, add_json_flag
from pymoe.errors import InputError
from pymoe.terminal import redact
from pymoe.terminal.display import printable

READING_SECONDS = 3  # for a warning, before the agent takes the whole screen

DETAILS = """
`launch` asks a running server for its model and its context, and starts the agent with them. Your own configuration of
the agent stays as it is. See docs/agents.md.

The JSON has `url`, `model`, `small_model`, `context`, `variables`, `key_variable`, `command` and `warnings`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    agents = parser.add_subparsers(required=True, dest="agent", help="the agent to start")
    for name, agent in AGENTS.items():
        own = agents.add_parser(name, help=f"start {agent.title}", allow_abbrev=False)
        add_json_flag(own)
        own.add_argument(
            "--url", default="http://127.0.0.1:9931", help="the server's address, or its port on 127.0.0.1"
        )
        own.add_argument(
            "--api-key",
            default=os.environ.get(KEY_VARIABLE),
            metavar="KEY",
            help=f"the server's API key; default: ${KEY_VARIABLE}",
        )
        own.add_argument(
            "--model", metavar="NAME", help="which model to use, if the server has several; default: the only one"
        )
        own.add_argument(
            "--small-model", metavar="NAME", help="another of the server's models, for titles and light subagents"
        )
        own.add_argument(
            "--print", action="store_true", help="show the variables and the command, and stop, as --json does"
        )
        own.add_argument("passed", nargs=argparse.REMAINDER, metavar="-- ARGS", help="arguments for the agent")


def run(args: argparse.Namespace) -> Result:
    agent, showing = AGENTS[args.agent], args.print or args.json
    if not showing and not system.is_installed(args.agent):
        raise InputError(f"{args.agent} is not on the PATH: npm install -g {agent.package}")
    if "" in (args.model, args.small_model):
        raise InputError("a model's name cannot be empty")
    server = ask_server(args.url, args.api_key, args.model, args.small_model)
    settings = agent.settings(server)
    command = [args.agent, *settings.arguments]
    passed = args.passed[1:] if args.passed[:1] == ["--"] else args.passed
    warnings = list(settings.warnings)
    if "--settings" in settings.arguments and any(word.partition("=")[0] == "--settings" for word in passed):
        warnings.append("your --settings replaces launch's, which turns auto mode off: add what --print shows to it")
    for warning in warnings:
        print(f"pymoe: {printable(warning)}", file=sys.stderr)
    if showing:
        variables = {name: redact.word(value) for name, value in settings.variables.items()}
        command += redact.words(passed)
        if variables != settings.variables or redact.words(passed) != passed:
            print(f"pymoe: secrets among your own settings are shown as {redact.HIDDEN}", file=sys.stderr)
        key = {settings.key_variable: KEY_VARIABLE} if server.keyed else {}
        data = {
            "url": server.url,
            "model": server.model,
            "small_model": server.models[-1].model,
            "context": server.context,
            "variables": variables,
            "key_variable": settings.key_variable if server.keyed else None,
            "command": command,
            "warnings": warnings,
        }
        return Result(data, system.shell_command(command, variables, key, wrap=True))

    summary = f"{agent.title} on {server.model} at {server.url}, with a context of {server.context} tokens"
    summary += f", and {server.small.model} for small tasks" if server.small else ""
    print(f"pymoe: {printable(summary)}", file=sys.stderr, flush=True)
    if warnings and sys.stdout.isatty():
        time.sleep(READING_SECONDS)
    key = {settings.key_variable: args.api_key} if server.keyed else {}
    system.become(command + passed, os.environ | settings.variables | key)
