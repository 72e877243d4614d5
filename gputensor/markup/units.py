"""Quantities in the unit that suits their size."""

from collections.abc import Mapping, Sequence

_KERNELS_SHOWN = 8


def size_text(nbytes: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def time_text(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def estimate_text(seconds_by_kernel: Mapping[str, float]) -> str:
    """An estimated time, and the kernels that take the most of it."""
    total = sum(seconds_by_kernel.values())
    ranked = sorted(seconds_by_kernel.items(), key=lambda entry: -entry[1])
    shown, rest = ranked[:_KERNELS_SHOWN], ranked[_KERNELS_SHOWN:]
    if rest:
        shown.append(("other kernels", sum(seconds for _, seconds in rest)))
    lines = (f"{time_text(seconds):>12}{seconds / total:>6.0%}  {name}" for name, seconds in shown)
    return "\n".join([f"Estimated time on the GPU, not measured: {time_text(total)}", *lines])


def number_text(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def distinct_texts(values: Sequence[float]) -> list[str]:
    """As `number_text`, with more digits where different values would read the same."""
    texts, digits = list(map(number_text, values)), 4
    while len(set(texts)) < len(set(values)) and digits < 17:
        digits += 1
        texts = [f"{value:.{digits}g}" for value in values]
    return texts
