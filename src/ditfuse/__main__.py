"""`python -m ditfuse`."""

import sys

from ditfuse.cli.main import main

sys.exit(main())
