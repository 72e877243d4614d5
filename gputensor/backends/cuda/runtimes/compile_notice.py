"""Tells the user, once, why a first use is slow."""

import logging
from functools import cache


def on_compiled(*, cache_hit: bool, **_details: object) -> None:
    """Triton calls this after each kernel."""
    if not cache_hit:
        _announce()


@cache
def _announce() -> None:
    logging.getLogger("gputensor").warning(
        "gputensor: compiling GPU kernels as they are first used, which takes up to a few seconds "
        "each; they are cached on disk, in TRITON_CACHE_DIR or ~/.triton"
    )
