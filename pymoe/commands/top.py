import argparse
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from pymoe.commands import Result, number
from pymoe.errors import Error, InputError
from pymoe.serving import server_client
from pymoe.terminal import redact
from pymoe.terminal.display import printable
from pymoe.terminal.keyboard import quit_key
from pymoe.top import samples, screen, views
from pymoe.top.samples import SAMPLE as SAMPLE
from pymoe.top.samples import WORKER as WORKER
from pymoe.top.screen import SHADES as SHADES
from pymoe.top.screen import render as render
from pymoe.top.screen import render_prompt as render_prompt
from pymoe.top.screen import render_workers as render_workers
from pymoe.top.views import OPTIONAL as OPTIONAL
from pymoe.top.views import PROGRESS as PROGRESS
from pymoe.top.views import PROMPT_WINDOW_S as PROMPT_WINDOW_S
from pymoe.top.views import difference as difference
from pymoe.top.views import hit_rate as hit_rate
from pymoe.top.views import in_one_prompt as in_one_prompt
from pymoe.top.views import name_limit as name_limit
from pymoe.top.views import remember as remember
from pymoe.top.views import worker_view as worker_view

REQUESTS = re.compile(r"^llamacpp:requests_processing (\d+)$", re.MULTILINE)
MOST_INTERVALS = 3  # for one view: a model that has just been loaded needs a second
KEY_POLL_S = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", nargs="?", default="http://127.0.0.1:9931", help="a server or a router, or its port on this machine"
    )
    parser.add_argument("--interval", type=number(0.1, 3600, float), default=1.0, help="seconds between samples")
    parser.add_argument("--once", action="store_true", help="print one view; the default unless stdout is a terminal")
    parser.add_argument("--api-key", default=os.environ.get("LLAMA_API_KEY"))


def scrape(url: str, key: str | None) -> dict[str, Any]:
    """The counters of a server that is streaming."""
    address = samples.address_of(url)
    figures = samples.read_figures(samples.Source(address, key).text("/metrics"))
    if "slots" not in figures:
        raise Error(f"the server at {address} is not streaming: its model is resident, asleep or without a worker")
    return figures


def one_view(source: samples.Source, interval: float) -> dict[str, Any]:
    viewer = views.Viewer()
    view = viewer.view(samples.take(source))
    for _ in range(MOST_INTERVALS):
        if views.lacks_rates(view):
            time.sleep(interval)
            view = viewer.view(samples.take(source))
    return view


def live_texts(source: samples.Source) -> Iterator[str]:
    """Outlasts the server. Only a first refusal ends it, as the address or the key is then wrong."""
    viewer, seen = views.Viewer(), False
    while True:
        try:
            text, seen = render(source.address, viewer.view(samples.take(source))), True
        except InputError:
            raise
        except Error as error:
            loading = isinstance(error, server_client.Refused) and error.status == 503
            if not (seen or loading or isinstance(error, server_client.Absent)):
                raise
            viewer, text = views.Viewer(), f"{printable(redact.urls(str(error)))}\n\nwaiting for the server"
        yield text


def next_in_background(texts: Iterator[str]) -> Future[str]:
    """On a daemon thread, so that q does not wait for a server that hangs."""
    future: Future[str] = Future()

    def fetch() -> None:
        try:
            future.set_result(next(texts))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    return future


def stay_open(source: samples.Source, interval: float) -> None:
    texts = live_texts(source)
    with quit_key(True) as quit_within:
        while True:
            text = next_in_background(texts)
            while not text.done():
                if quit_within(KEY_POLL_S):
                    return
            print(screen.frame(text.result()), flush=True)
            if quit_within(interval):
                return


def run(args: argparse.Namespace) -> Result:
    source = samples.Source(samples.address_of(args.url), args.api_key)
    if sys.stdout.isatty() and not (args.once or args.json):
        stay_open(source, args.interval)
        return Result({}, "")
    view = one_view(source, args.interval)
    return Result(view, render(source.address, view))
