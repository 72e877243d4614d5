"""The Array API standard's namespace, which `x.__array_namespace__()` gives.

It has no complex numbers and no uint64. Its functions promote dtypes within a kind, as the
standard asks; a tensor's own operators never do.
"""

from math import e, inf, nan, pi  # noqa: F401

from gputensor.array_api import linalg  # noqa: F401
from gputensor.array_api.elementwise import *  # noqa: F403
from gputensor.array_api.functions import *  # noqa: F403
from gputensor.array_api.promotion import *  # noqa: F403
from gputensor.tensors.interop.protocols import ARRAY_API_VERSIONS

__array_api_version__ = ARRAY_API_VERSIONS[-1]
newaxis = None
