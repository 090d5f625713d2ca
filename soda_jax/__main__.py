"""Entry point of `python -m soda_jax`."""

import sys

from soda_jax.cli.main import main

sys.exit(main())
