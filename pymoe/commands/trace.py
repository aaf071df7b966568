import argparse
import json
import tempfile
from pathlib import Path

from pymoe import hub, stream
from pymoe.commands import Result, add_device, add_model, number, read_text
from pymoe.errors import InputError
from pymoe.model import Model
from pymoe.traces import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-p", "--prompt", help="text to continue; with --chat, the first user turn")
    parser.add_argument(
        "--chat", type=Path, metavar="FILE", help="user turns, one a line, or a JSON list of turns or messages"
    )
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("-n", "--tokens", type=number(1, 1 << 20), default=256, help="the most to generate in a turn")
    parser.add_argument("--moe-slots", help="a count, a share or a size; default: what memory allows")
    add_device(parser)


def read_chat(path: Path) -> list[dict[str, str]]:
    text = read_text(path).strip()
    try:
        turns = (
            json.loads(text)
            if path.suffix == ".json" or text[:2] in ("[{", '["', "[\n", '{"', "{\n")
            else text.splitlines()
        )
        turns = turns["messages"] if isinstance(turns, dict) else turns
        messages = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
        return [{"role": m["role"].strip(), "content": m["content"]} for m in messages if m["content"].strip()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a list of turns, or of messages with a role and a content: {error}") from error


def converse(model: Model, messages: list[dict[str, str]], tokens: int) -> None:
    """The model answers each user turn that the file does not answer itself."""
    history = []
    for message, following in zip(messages, [*messages[1:], {"role": ""}], strict=True):
        history.append(message)
        if message["role"] == "user" and following["role"] != "assistant":
            reply = "".join(model.generate(model.chat_prompt(history), tokens, reuse=True))
            history.append({"role": "assistant", "content": reply})


def run(args: argparse.Namespace) -> Result:
    messages = [{"role": "user", "content": args.prompt}] if args.prompt else []
    messages += read_chat(args.chat) if args.chat else []
    if not messages:
        raise InputError("give a prompt with -p, or turns with --chat")
    path = hub.resolve(args.model)
    facts = hub.inspect_moe(path)
    if args.out.suffix == ".gguf" or args.out.is_dir() or not args.out.parent.is_dir():
        raise InputError(f"cannot write a trace to {args.out}")
    context = sum(len(message["content"].encode(errors="replace")) + args.tokens + 32 for message in messages) + 256

    with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:  # a failed run leaves an earlier trace alone
        draft = Path(scratch, "trace.tsv")
        settings = stream.from_environment(slots=args.moe_slots, trace=draft, max_batch=1, warm=False)
        with Model(
            path, settings, args.device, context=min(context, facts.context_length or context), threads=args.threads
        ) as model:
            if args.chat:
                converse(model, messages, args.tokens)
            else:
                list(model.generate(args.prompt, args.tokens))
        summary = Trace(draft).summary
        draft.replace(args.out)
    return Result(
        summary | {"trace": str(args.out)},
        f"{args.out}: {summary['prompt_tokens']} prompt and {summary['decode_tokens']} decoded tokens",
    )
