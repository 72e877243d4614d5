import sys

from gputensor.cli.main import main

sys.exit(main())
