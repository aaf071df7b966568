import argparse
import json
import os
import shlex
import shutil
import signal
import sys

from pymoe import redact, server_client
from pymoe.agents import AGENTS, KEY_VARIABLE, Endpoint
from pymoe.commands import Result, add_json_flag
from pymoe.display import printable
from pymoe.errors import Error, InputError

ROOMY_CONTEXT = 32768
ROOMIER_CONTEXTS = {"claude": 65536}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    agents = parser.add_subparsers(required=True, dest="agent")
    for name, agent in AGENTS.items():
        own = agents.add_parser(name, help=f"start {agent.title}", allow_abbrev=False)
        add_json_flag(own)
        own.add_argument("--url", default="http://127.0.0.1:9931", help="the server; default: %(default)s")
        own.add_argument("--api-key", default=os.environ.get(KEY_VARIABLE), help=f"default: ${KEY_VARIABLE}")
        own.add_argument("--print", action="store_true", help="show the settings and stop, as --json does")
        own.add_argument("passed", nargs=argparse.REMAINDER, metavar="-- ARGS", help=f"go to {name}")


def ask_server(url: str, key: str | None) -> Endpoint:
    address = server_client.address_of(url)
    body = server_client.get(address, "/props", key, "is it pymoe serve?", ". Start pymoe serve, or give --url")
    try:
        props = json.loads(body)
        model, context = str(props["model_alias"]), int(props["default_generation_settings"]["n_ctx"])
        vision = bool(props.get("modalities", {}).get("vision"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{address} does not name its model and context: is it pymoe serve?") from error
    if context <= 0:
        raise Error(f"{address} routes to several models: give the --url of a server that runs one")
    return Endpoint(address, model, context, bool(key), vision)


def run(args: argparse.Namespace) -> Result:
    agent, showing = AGENTS[args.agent], args.print or args.json
    if not showing and not shutil.which(args.agent):
        raise InputError(f"{args.agent} is not on the PATH: npm install -g {agent.package}")
    server = ask_server(args.url, args.api_key)
    settings = agent.settings(server)
    command = [args.agent, *settings.arguments]
    passed = args.passed[1:] if args.passed[:1] == ["--"] else args.passed
    if server.context < (roomy := ROOMIER_CONTEXTS.get(args.agent, ROOMY_CONTEXT)):
        advice = f"serve with -c {roomy} or more"
        print(f"pymoe: an agent's own prompt takes much of {server.context} tokens: {advice}", file=sys.stderr)
    if showing:
        variables = {name: redact.word(value) for name, value in settings.variables.items()}
        command += redact.words(passed)
        if variables != settings.variables or redact.words(passed) != passed:
            print(f"pymoe: secrets among your own settings are shown as {redact.HIDDEN}", file=sys.stderr)
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        lines += [f'{settings.key_variable}="${KEY_VARIABLE}"'] if server.keyed else []
        data = {
            "url": server.url,
            "model": server.model,
            "context": server.context,
            "variables": variables,
            "key_variable": settings.key_variable if server.keyed else None,
            "command": command,
        }
        return Result(data, " \\\n".join([*lines, shlex.join(command)]))

    summary = f"{agent.title} on {server.model} at {server.url}, with a context of {server.context} tokens"
    print(f"pymoe: {printable(summary)}", file=sys.stderr, flush=True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    key = {settings.key_variable: args.api_key} if server.keyed else {}
    os.execvpe(args.agent, command + passed, os.environ | settings.variables | key)
