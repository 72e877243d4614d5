"""Elementwise ops: the language of their formulas, its functions, and applying them."""
