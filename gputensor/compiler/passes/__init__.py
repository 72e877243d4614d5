"""Rewrites of a trace's calls. `pipeline` gives their order."""
