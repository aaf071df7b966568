"""The pages in docs/reference/ that ci/checks/write_reference.py makes are current, and so is `--help`."""

import argparse
import re
import runpy
from dataclasses import fields
from types import SimpleNamespace

import pytest
from support import ROOT

import pymoe
from pymoe.commands import catalog

reference = SimpleNamespace(**runpy.run_path(str(ROOT / "ci/checks/write_reference.py")))
FOLDER = ROOT / reference.FOLDER


def check_current(page):
    if page.read_text(encoding="utf-8") != reference.rewritten(page):
        pytest.fail(f"{reference.FOLDER}/{page.name} is stale. To rewrite it, run: {reference.COMMAND}", pytrace=False)


def parsers(parser=None):
    parser = parser or catalog.make_parser(catalog.COMMANDS)
    return [parser, *(each for below, _ in reference.subcommands(parser) for each in parsers(below))]


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_page_is_current(name):
    check_current(FOLDER / name)


def test_a_changed_definition_makes_its_page_stale(monkeypatch):
    monkeypatch.setitem(catalog.COMMANDS, "pull", "fetch a model")
    with pytest.raises(pytest.fail.Exception, match=re.escape(reference.COMMAND)):
        check_current(FOLDER / "commands.md")


@pytest.mark.parametrize("name", reference.PAGES)
def test_an_edit_of_the_generated_part_makes_a_page_stale(name, tmp_path):
    text = (FOLDER / name).read_text(encoding="utf-8")
    (tmp_path / name).write_text(text.replace(reference.END, f"An edit.\n\n{reference.END}"), encoding="utf-8")
    with pytest.raises(pytest.fail.Exception, match="stale"):
        check_current(tmp_path / name)


def test_neither_the_page_nor_help_shows_the_environment(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("LLAMA_API_KEY", "a-secret")
    check_current(FOLDER / "commands.md")
    assert [each.prog for each in parsers() if "a-secret" in each.format_help()] == []


def test_every_argument_has_a_help():
    lacking = [
        (parser.prog, action.dest)
        for parser in parsers()
        for action in parser._actions
        for action in (action._choices_actions if isinstance(action, argparse._SubParsersAction) else [action])
        if not action.help
    ]
    assert lacking == []


def test_help_shows_defaults_and_keeps_lists_and_examples(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("NO_COLOR", "1")
    helps = {each.prog: each.format_help() for each in parsers()}
    assert "default: 25% 50% 75%\n" in helps["pymoe sweep"]
    assert "\n\n    pymoe verify -m MODEL --moe-ram 8G --moe-cpu-share 1\n\n" in helps["pymoe verify"]
    assert "\n- `kl`, `top1`: " in helps["pymoe verify"]


def test_every_variable_has_a_meaning_and_a_default():
    texts = reference.meanings(pymoe.Stream)
    assert set(texts) == {each.name for each in fields(pymoe.Stream)}
    assert [name for name, text in texts.items() if "\n\nDefault: " not in text] == []


def test_every_figure_has_a_meaning_that_fits_a_cell():
    texts = reference.meanings(pymoe.Stats)
    assert set(texts) == {each.name for each in fields(pymoe.Stats)} | {"hit_rate"}
    assert [name for name, text in texts.items() if not text or "\n\n" in text] == []


def test_the_page_of_stats_names_every_other_metric():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("moe/**/*.cpp"))
    names, page = set(re.findall(r'metric\(\s*"(\w+)",', sources)), (FOLDER / "stats.md").read_text(encoding="utf-8")
    assert {"slots", "asides_total"} <= names
    assert [name for name in names if not re.search(rf"`pymoe_{name}\b", page)] == []


def test_text_is_not_taken_for_markup():
    text = reference.markdown("a|b <c> *d* $E _f G_H `<i>|*`, see docs/dev/lab.md#j.")
    row = reference.table(["x"], [[text]]).splitlines()[-1]
    assert row == r"| a\|b \<c> \*d\* \$E \_f G_H `<i>\|*`, see [docs/dev/lab.md#j](../dev/lab.md#j). |"
