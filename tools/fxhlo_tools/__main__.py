import sys

from fxhlo_tools.cli import main

sys.exit(main())
