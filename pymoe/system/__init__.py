"""The machine: files, folders, HTTP, and what differs between Linux and Windows, by the same names in both."""

import sys

WINDOWS = sys.platform == "win32"

if sys.platform == "win32":
    from pymoe.system.windows import *  # noqa: F403
else:
    from pymoe.system.linux import *  # noqa: F403
