"""`python -m fusedpool`."""

import sys

from fusedpool.cli import main

if __name__ == "__main__":
    sys.exit(main())
