"""Choosing kernels' blocks by timing them: when a user asks, or beforehand for a shipped table."""
