import sys

from scadapter.cli import main

sys.exit(main())
