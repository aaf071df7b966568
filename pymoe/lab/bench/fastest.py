"""Gives a peer the fastest back end for its card, by trying each."""

from dataclasses import replace

from pymoe.errors import Error, InputError
from pymoe.lab.bench import model
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.workload import Workload, shorten
from pymoe.native import backends, libllama

TRIAL_DECODE = 48


def choices(work: Workload, contender: Contender) -> list[str]:
    """Empty unless there is a choice, and neither the user nor pymoe itself has made it."""
    named = contender.device or contender.options["--device"] is not None
    found = [] if contender.streamed or named else libllama.backends_of_card(work.device)
    if work.bus_divisor > 1:
        found = list(filter(backends.is_cuda, found))
    return found if len(found) > 1 else []


def expected_seconds(work: Workload, contender: Contender) -> float:
    """For the whole workload, from the rates in a short one."""
    short = replace(shorten(work, work.batch), decode=min(work.decode, TRIAL_DECODE), cold=False, crowd=False)
    run = model.run_once(short, contender, warm_up=False)
    tokens = {"prompt": work.prompt, "decode": work.turns * work.decode, "turn": (work.turns - 1) * work.turn}
    return sum(count / run[f"{phase}_tok_s"] for phase, count in tokens.items() if count)


def try_each(work: Workload, contender: Contender) -> dict[str, float | None]:
    """The seconds on each device, or None where it fails. Raises an Error if it does everywhere."""
    seconds: dict[str, float | None] = {}
    failures = []
    for device in choices(work, contender):
        try:
            seconds[device] = expected_seconds(work, replace(contender, device=device))
        except InputError:
            raise
        except Error as error:
            seconds[device] = None
            failures.append(f"on {device}: {error}")
    if failures and len(failures) == len(seconds):
        raise Error("\n".join(failures))
    return seconds
