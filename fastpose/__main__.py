"""`python -m fastpose`, which is also how torchrun starts a command."""

import sys

from fastpose.cli import main

sys.exit(main())
