"""`gt.compile`: trace a function, fuse its work, plan its memory and replay it."""

from gputensor.compiler.compiled import Compiled, compile
from gputensor.compiler.explain import Explanation

__all__ = ["Compiled", "Explanation", "compile"]
