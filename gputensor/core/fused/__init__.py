"""The primitives of fused ops. Unless its module says otherwise, a backend may leave one out.

Its op then composes it from the plain ones. The assumptions of `gputensor.core.primitives` hold
here too. Rows lie along the last dim.
"""
