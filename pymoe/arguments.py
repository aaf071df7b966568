"""The argument parser that every command uses."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from pymoe import redact


class Parser(argparse.ArgumentParser):
    """Its complaints quote no secret."""

    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = sys.argv[1:] if args is None else args
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(redact.text(message, self._given))
