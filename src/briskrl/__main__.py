import sys

from briskrl.cli import main

sys.exit(main())
