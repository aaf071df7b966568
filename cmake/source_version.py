"""Write the header that names this source, for a server and its workers: source_version.py OUT VERSION FILE..."""

import hashlib
import sys
from pathlib import Path

if __name__ == "__main__":
    digest = hashlib.sha256(b"".join(Path(name).read_bytes() for name in sys.argv[3:])).hexdigest()
    Path(sys.argv[1]).write_text(f'#define PYMOE_SOURCE_VERSION "{sys.argv[2]}+{digest[:8]}"\n')
