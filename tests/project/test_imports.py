import ast

from support import ROOT


def imported(path):
    """Every dotted name that an import could mean."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level]
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def test_only_commands_import_the_benchmarks():
    users = {
        path.relative_to(ROOT / "pymoe").parts[0]
        for path in (ROOT / "pymoe").rglob("*.py")
        if any(f"{name}.".startswith("pymoe.bench.") for name in imported(path))
    }
    assert users == {"bench", "commands"}
