"""The lock that keeps Triton's compiler and its interpreter apart.

Interpreting patches `triton.language` for the whole process, so nothing may compile meanwhile.
"""

import os
import threading

TRITON_LOCK = threading.RLock()
# A child could never take it from a thread that it lacks, nor undo that thread's patches.
os.register_at_fork(
    before=TRITON_LOCK.acquire,
    after_in_parent=TRITON_LOCK.release,
    after_in_child=TRITON_LOCK.release,
)
