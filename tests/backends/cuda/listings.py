"""Machine code written by hand, for the cases that no assembler makes on demand."""

from itertools import count

from gputensor.backends.cuda.compiling.sass import parse


def code_of(text):
    """A label or an instruction on each line. Each instruction stalls for one cycle."""
    addresses, encoding = count(0, 16), f"/* 0x0 */\n/* {1 << 41:#x} */"
    lines = [
        line if line.endswith(":") else f"/*{next(addresses):04x}*/ {line} ; {encoding}"
        for line in map(str.strip, text.strip().splitlines())
        if line
    ]
    return parse("\n".join(lines))
