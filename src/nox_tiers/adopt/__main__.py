import sys

from nox_tiers.adopt.cli import main

sys.exit(main())
