"""IPython, where it is running. It is never imported for the sake of asking."""

import sys
from typing import Any


def running_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
