"""The lock that keeps Triton's compiler and its interpreter apart.

Interpreting patches `triton.language` for the whole process, so nothing may compile meanwhile.
"""

import threading

TRITON_LOCK = threading.RLock()
