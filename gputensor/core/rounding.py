"""Rounding counts up."""


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
