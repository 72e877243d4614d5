"""Turns primitives into Triton kernel launches, and carries those out on a runtime."""
