"""`pymoe serve` as a contender: how it is started, and what it chose."""

import json
import subprocess
import sys
from collections.abc import Mapping

from pymoe.api.stream import without_settings
from pymoe.errors import Error
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.workload import Figures, Workload
from pymoe.native import libllama
from pymoe.terminal.display import size

COMMAND = (sys.executable, "-m", "pymoe", "serve", "--json")


def plain_flags(work: Workload) -> list[str]:
    """Only the model, unless the benchmark's device or threads are not those that it would take anyway."""
    flags = ["-m", work.facts.shards[0]]
    if (libllama.gpus() or ["CPU"]) != [work.device]:
        flags += ["-dev", "none" if work.device == "CPU" else work.device]
    if work.threads != libllama.default_threads():
        flags += ["-t", str(work.threads)]
    return flags


def plan_in(output: str) -> Figures:
    return next((json.loads(line) for line in output.splitlines() if line.startswith('{"')), {})


def plain_context(work: Workload, variables: Mapping[str, str]) -> int:
    command = [*COMMAND, "--dry-run", *plain_flags(work)]
    done = subprocess.run(command, env=without_settings() | dict(variables), capture_output=True, text=True)
    if done.returncode:
        raise Error(f"plain serve has no context to keep: {plan_in(done.stdout).get('error') or done.stderr[-500:]}")
    return int(plan_in(done.stdout)["total_context"])


def start(work: Workload, contender: Contender, machine: Mapping[str, str]) -> tuple[Server, Figures]:
    """The server and its plan. With flags or settings it keeps plain serve's context, or it could win by less."""
    flags, plain = [*plain_flags(work), *contender.flags], contender.plain_variables or {}
    tuned = contender.flags or contender.variables != plain
    if tuned and contender.options["--ctx-size"] is None:
        flags += ["-c", str(plain_context(work, {**plain, **machine}))]
    server = Server(flags, {**contender.variables, **machine}, COMMAND)
    plan = plan_in(server.log())
    if plan["context"] < work.length:
        server.kill()
        raise Error(f"serve's context is {plan['context']} tokens, and the workload needs {work.length}")
    return server, plan


def describe(plan: Figures) -> str:
    slots = f"{plan['slots']} of {plan['experts']} experts in slots ({size(plan['memory']['slots'])})"
    tier = f", a RAM tier of {size(plan['tier_bytes'])}" if plan["tier_bytes"] else ""
    return (
        f"-c {plan['total_context']} -ub {plan['batch']} -b {plan['pass_tokens']}, "
        f"{'resident' if plan['resident'] else slots} on {plan['device']}{tier}"
    )
