"""The record in device memory through which kernels report a bad index or a zero divisor.

It holds three i64: the number of the site that failed first (0 for none), and two details.
"""

import numpy as np

from gputensor.core.errors import Error
from gputensor.core.locks import new_lock
from gputensor.core.program import Fault

RECORD_LENGTH = 3
NO_FAULT = np.zeros(RECORD_LENGTH, np.int64).view(np.uint8)

_sites: list[tuple[Fault, str]] = []
_lock = new_lock()


def site_number(fault: Fault, op: str) -> int:
    with _lock:
        if (fault, op) not in _sites:
            _sites.append((fault, op))
        return _sites.index((fault, op)) + 1


def error_of(site: int, first_detail: int, second_detail: int) -> Error:
    fault, op = _sites[site - 1]
    error = fault(op, first_detail, second_detail)
    error.add_note(
        "The GPU runs behind Python, so this comes from an op before this line. "
        "No optimizer step has taken effect since, and the device is still usable."
    )
    return error
