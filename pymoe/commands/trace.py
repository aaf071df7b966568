import argparse
from itertools import takewhile
from pathlib import Path

from pymoe.api import stream
from pymoe.api.model import Model
from pymoe.commands import Result, add_device, add_model, number
from pymoe.errors import Error, InputError
from pymoe.lab.chats import read_chat
from pymoe.models import lookup
from pymoe.native.traces import Trace
from pymoe.system.files import drafting

DETAILS = """
A trace lists the experts that each token used in each layer, and the experts that were predicted for it. `plan`,
`policy`, `moe-cache` and `sample synthetic` read traces. See docs/dev/lab.md#recording-a-trace, and for the files
docs/dev/formats.md.

With `--chat`, the model answers each user turn that no assistant message follows. The rest is traced as prompt. A file
that leaves the model nothing to answer is refused.

The JSON includes `trace`, `prompt_tokens`, `decode_tokens` and `predictors`, which scores the predictions.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    add_model(parser)
    parser.add_argument("-p", "--prompt", help="the text to continue; with --chat, the first user turn")
    parser.add_argument(
        "--chat",
        type=Path,
        metavar="FILE",
        help="a file of user turns, one a line, or a JSON list of turns or messages",
    )
    parser.add_argument("-o", "--out", type=Path, required=True, help="the trace file to write")
    parser.add_argument(
        "-n",
        "--tokens",
        type=number(1, 1 << 20),
        default=256,
        metavar="N",
        help="the most tokens to generate in a turn",
    )
    parser.add_argument(
        "--moe-slots",
        metavar="N",
        help="how many experts to keep in memory: a count, a share or a size; default: what memory allows",
    )
    add_device(parser)


def record(model: Model, prompt: str | list[int], tokens: int) -> str:
    """The reply, which ends early if the trace does."""
    return "".join(takewhile(lambda _: not model.trace_error, model.generate(prompt, tokens, reuse=True)))


def open_turns(messages: list[dict[str, str]]) -> list[int]:
    """The user turns that the file does not answer itself."""
    roles = [message["role"] for message in messages]
    return [i for i, role in enumerate(roles) if role == "user" and roles[i + 1 : i + 2] != ["assistant"]]


def converse(model: Model, messages: list[dict[str, str]], tokens: int) -> None:
    history, unanswered = [], open_turns(messages)
    for i, message in enumerate(messages):
        history.append(message)
        if model.trace_error:
            return
        if i in unanswered:
            history.append({"role": "assistant", "content": record(model, model.chat_tokens(history), tokens)})
        elif i == len(messages) - 1:  # what follows the last reply is traced too, as a prompt
            record(model, model.chat_tokens(history), 1)


def run(args: argparse.Namespace) -> Result:
    messages = [{"role": "user", "content": args.prompt}] if args.prompt else []
    messages += read_chat(args.chat) if args.chat else []
    if not messages:
        raise InputError(f"{args.chat} has no turns" if args.chat else "give a prompt with -p, or turns with --chat")
    if not open_turns(messages):
        raise InputError(f"{args.chat} leaves the model nothing to answer: end it with a user turn")
    path = lookup.resolve(args.model)
    facts = lookup.inspect_moe(path)
    if args.out.suffix == ".gguf" or args.out.resolve() == path.resolve():
        raise InputError(f"cannot write a trace to {args.out}, which names a model")
    context = sum(len(message["content"].encode(errors="replace")) + args.tokens + 32 for message in messages) + 256

    with drafting(args.out) as draft:
        settings = stream.from_environment(slots=args.moe_slots, trace=draft, max_batch=1, warm=False)
        with Model(
            path, settings, args.device, context=min(context, facts.context_length or context), threads=args.threads
        ) as model:
            if args.chat:
                converse(model, messages, args.tokens)
            else:
                record(model, args.prompt, args.tokens)
            if model.trace_error:
                raise Error(model.trace_error.replace(str(draft), str(args.out)))
        summary = Trace(draft).summary
    return Result(
        summary | {"trace": str(args.out)},
        f"{args.out}: {summary['prompt_tokens']} prompt and {summary['decode_tokens']} decoded tokens",
    )
