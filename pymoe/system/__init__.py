"""What differs between Linux and Windows, and no library does for us. Both modules define the same names."""

import sys

WINDOWS = sys.platform == "win32"

if sys.platform == "win32":
    from pymoe.system.windows import *  # noqa: F403
else:
    from pymoe.system.linux import *  # noqa: F403
