"""Ops that choose, join and write elements."""
