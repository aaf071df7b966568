"""Rewrites the generated part of each page in docs/reference/ from the definitions in the package.

It uses none of argparse's formatting, which depends on the terminal and on Python's version.
"""

import argparse
import ast
import inspect
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import pymoe
from pymoe.commands import catalog
from pymoe.terminal import help_text

FOLDER = "docs/reference"
ROOT = Path(__file__).resolve().parents[2]
COMMAND = "python ci/checks/write_reference.py"
BEGIN = f"<!-- Generated from the package's definitions. Edit those, and run: {COMMAND} -->"
END = "<!-- End of the generated part. -->"
EVERY_COMMAND_HAS = ("help", "json")
CODE_OR_PAGE_OR_MARKUP = re.compile(r"(`[^`]*`)|(docs/[\w/-]+\.md(?:#[\w-]+)?)|([\\*<\[\]$~]|\b_|_\b)")


def markdown(text: str) -> str:
    """Code stays as it is, a page's path becomes a link, and nothing else is taken for markup."""

    def convert(match: re.Match[str]) -> str:
        code, page, markup = match.groups()
        return code or (f"[{page}]({posixpath.relpath(page, FOLDER)})" if page else f"\\{markup}")

    return CODE_OR_PAGE_OR_MARKUP.sub(convert, text)


def prose(text: str | None) -> Iterator[str]:
    for block in help_text.blocks(text) if text else ():
        if block[0].startswith(help_text.EXAMPLE):
            yield "\n".join(["```sh", *(line.removeprefix(help_text.EXAMPLE) for line in block), "```"])
        else:
            yield "\n".join(map(markdown, block))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def subcommands(parser: argparse.ArgumentParser) -> Iterator[tuple[argparse.ArgumentParser, str]]:
    """Each with its summary."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from ((action.choices[each.dest], each.help or "") for each in action._choices_actions)


def values(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    word = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest).upper()
    forms: dict[object, str] = {"?": f"[{word}]", "*": f"[{word}...]", "+": f"{word}...", "...": f"[{word}...]"}
    return forms.get(action.nargs, word)


def spelling(action: argparse.Action, flags: Sequence[str]) -> str:
    return f"{', '.join(flags)} {values(action)}".strip()


def index(parser: argparse.ArgumentParser, above: str) -> str:
    names = ((f"{above} {each.prog.split()[-1]}", summary) for each, summary in subcommands(parser))
    rows = ([f"[`{name}`](#{name.replace(' ', '-')})", markdown(sentence(summary))] for name, summary in names)
    return table(["Command", "What it does"], rows)


def sections(parent: argparse.ArgumentParser, above: str) -> Iterator[str]:
    for parser, summary in subcommands(parent):
        name = f"{above} {parser.prog.split()[-1]}"
        own = [action for action in parser._actions if action.dest not in EVERY_COMMAND_HAS]
        needed = [spelling(each, each.option_strings[:1]) for each in own if each.option_strings and each.required]
        optional = ["[FLAG...]"] if any(each.option_strings and not each.required for each in own) else []
        words = [values(each) for each in own if not each.option_strings]
        last = [word for word in words if "-- " in word]  # what follows -- is another program's
        usage = [name, *(word for word in words if word not in last), *needed, *optional, *last]
        yield f"{'#' * len(name.split())} {name}"
        yield markdown(sentence(summary))
        yield f"```text\n{' '.join(usage)}\n```"
        if parser.description not in (None, summary):
            yield from prose(parser.description)
        if any(subcommands(parser)):
            yield index(parser, name)
        elif own:
            helps = (markdown(help_text.with_default(each) % vars(each)) for each in own)
            names = (f"`{spelling(each, each.option_strings)}`" for each in own)
            yield table(["Argument", "Meaning"], zip(names, helps, strict=True))
        yield from prose(parser.epilog)
        yield from sections(parser, name)


def commands() -> Iterator[str]:
    parser = catalog.make_parser(catalog.COMMANDS)
    yield index(parser, "pymoe")
    yield from prose(parser.epilog)
    yield from sections(parser, "pymoe")


def meanings(kind: type) -> dict[str, str]:
    """The docstrings of a dataclass's fields and properties, by name."""
    (definition,) = (each for each in ast.parse(inspect.getsource(kind)).body if isinstance(each, ast.ClassDef))
    found = {name: inspect.getdoc(member) or "" for name, member in vars(kind).items() if isinstance(member, property)}
    for node, following in pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign):
            text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            found[ast.unparse(node.target)] = inspect.cleandoc(text)
    return dict(sorted(found.items()))


def variables() -> Iterator[str]:
    texts = {f"ONEBIT_MOE_{name.upper()}": list(prose(text)) for name, text in meanings(pymoe.Stream).items()}
    yield table(["Variable", "Meaning"], ([f"[`{name}`](#{name.lower()})", text[0]] for name, text in texts.items()))
    for name, text in texts.items():
        yield from (f"### {name}", *text)


def stats() -> Iterator[str]:
    yield table(["Key", "Meaning"], ([f"`{key}`", *prose(text)] for key, text in meanings(pymoe.Stats).items()))


PAGES: dict[str, Callable[[], Iterator[str]]] = {"commands.md": commands, "variables.md": variables, "stats.md": stats}


def rewritten(page: Path) -> str:
    """The page's text, with what is between its two marks made afresh."""
    text = page.read_text(encoding="utf-8")
    return "\n\n".join([text[: text.index(BEGIN)] + BEGIN, *PAGES[page.name](), text[text.index(END) :]])


def main() -> None:
    if catalog.UNAVAILABLE:
        sys.exit(f"run this on Linux: here the reference would lack {', '.join(catalog.UNAVAILABLE)}")
    for name in PAGES:
        page = ROOT / FOLDER / name
        page.write_text(rewritten(page), encoding="utf-8")


if __name__ == "__main__":
    main()
