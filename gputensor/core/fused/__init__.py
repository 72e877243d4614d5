"""Primitives that a backend may leave out, because ops can compose each from the plain ones.

The assumptions of `gputensor.core.primitives` hold here too. Rows lie along the last dim.
"""
