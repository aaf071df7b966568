import argparse
import time
from dataclasses import asdict

from pymoe.api import stream
from pymoe.api.model import Model
from pymoe.commands import SLOTS_HELP, Result, add_device, add_model, number
from pymoe.terminal import display

DETAILS = """
The hit rate is the share of the experts used that the model did not have to ask the drive for.

The JSON has `text`, `prompt_tok_s`, `decode_tok_s` and `stats`. For the keys of `stats`, see docs/reference/stats.md.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    add_model(parser)
    parser.add_argument("-p", "--prompt", default="A mixture-of-experts model is", help="the text to continue")
    parser.add_argument(
        "-n", "--tokens", type=number(0, 1 << 20), default=128, metavar="N", help="the most tokens to generate"
    )
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--moe-slots", metavar="N", help=f"{SLOTS_HELP} (the default)")
    add_device(parser)


def run(args: argparse.Namespace) -> Result:
    settings = stream.from_environment(slots=args.moe_slots)
    context = len(args.prompt.encode(errors="replace")) + args.tokens + 256
    with Model(args.model, settings, args.device, context=context, threads=args.threads) as model:
        messages = [{"role": "user", "content": args.prompt}]
        prompt = model.chat_tokens(messages) if args.chat else model.tokenize(args.prompt)
        pieces, times = [], [time.perf_counter()]
        for piece in model.generate(prompt, args.tokens):
            pieces.append(piece)
            times.append(time.perf_counter())
            if not args.json:
                print(piece, end="", flush=True)
    stats = model.stats
    prompt_rate = len(prompt) / (times[1] - times[0]) if pieces else 0.0
    decode_rate = (len(pieces) - 1) / (times[-1] - times[1]) if len(pieces) > 1 else 0.0
    streaming = (
        f"{stats.slots} slots ({display.size(stats.slot_bytes)}) on {stats.device}: "
        f"hit rate {stats.hit_rate:.1%}, {display.size(stats.bytes_read)} read"
    )
    return Result(
        {"text": "".join(pieces), "prompt_tok_s": prompt_rate, "decode_tok_s": decode_rate, "stats": asdict(stats)},
        f"\n\nprompt {prompt_rate:.1f} tok/s, decode {decode_rate:.1f} tok/s\n"
        + (streaming if stats.slots else "resident"),
    )
