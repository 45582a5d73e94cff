import sys

from raymx.cli import main

sys.exit(main())
