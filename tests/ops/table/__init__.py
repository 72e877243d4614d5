"""The table of public ops, which drives the tests beside it. A new op needs a row here."""

from tests.ops.table import constructors, elementary, elementwise, reductions, shapes, spellings

OPS = [*elementwise.OPS, *reductions.OPS, *shapes.OPS, *constructors.OPS]
OPS += elementary.OPS + spellings.OPS


def by_name(ops):
    """The rows of each public name."""
    groups = {}
    for op in ops:
        groups.setdefault(op.name, []).append(op)
    return groups
