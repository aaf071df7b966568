"""The layout of `--help`. ci/checks/write_reference.py makes docs/reference/commands.md from the same texts.

A command's epilog is a small part of Markdown: paragraphs, lists whose items begin with "- ", and indented examples.
"""

import argparse
import textwrap

ITEM, EXAMPLE = "- ", "    "


def blocks(text: str) -> list[list[str]]:
    """Each paragraph as one line, each list as one line for each item, and each example as it is."""
    return [
        block.splitlines()
        if block.startswith(EXAMPLE)
        else [" ".join(line.split()) for line in block.replace(f"\n{ITEM}", f"\0{ITEM}").split("\0")]
        for block in text.strip("\n").split("\n\n")
    ]


def with_default(action: argparse.Action) -> str:
    """A help that speaks of its default is left alone. So a key from the environment is never shown."""
    text, default = action.help or "", action.default
    if not text or "default" in text or action.nargs == 0 or default in (None, argparse.SUPPRESS):
        return text
    shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
    return f"{text}; default: {shown.replace('%', '%%')}"


def _wrap(text: str, width: int, hanging: str = "") -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=hanging, break_on_hyphens=False, break_long_words=False)


class Formatter(argparse.HelpFormatter):
    """It keeps an epilog's blocks, shows defaults, and breaks no flag or path across lines."""

    def _get_help_string(self, action: argparse.Action) -> str:
        return with_default(action)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return _wrap(text, width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        def fill(line: str) -> str:
            hanging = " " * len(ITEM) if line.startswith(ITEM) else ""
            return line if line.startswith(EXAMPLE) else "\n".join(_wrap(line, width, hanging))

        return textwrap.indent("\n\n".join("\n".join(map(fill, block)) for block in blocks(text)), indent)
