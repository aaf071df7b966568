"""Models to test and measure with: one small real one, and synthetic ones of any size."""

from importlib.resources import files


def text() -> str:
    """About 900 tokens of prose, code and arithmetic."""
    return files(__name__).joinpath("text.txt").read_text(encoding="utf-8")
