"""The package's exceptions."""


class Error(Exception):
    """A load, run or check failed."""


class InputError(Error):
    """The caller's file, setting or argument is at fault."""
