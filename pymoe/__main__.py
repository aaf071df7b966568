import sys

from pymoe.cli import main

sys.exit(main())
