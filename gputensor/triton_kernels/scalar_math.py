"""Functions of single elements that are more than one Triton expression."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Triton's `/` on f32 is approximate, so 49 / 49 could miss 1.
    if a.dtype == tl.float32:
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def wrapping_negate(x: tl.tensor) -> tl.tensor:
    return tl.sub(tl.zeros_like(x), x, sanitize_overflow=False)


@triton.jit
def truncated_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For Ints, with b never 0."""
    if a.dtype.is_int_signed():
        # The least Int over -1 overflows, which is undefined for a division but wraps here.
        by_minus_one = b == -1
        quotient = tl.where(by_minus_one, wrapping_negate(a), a // tl.where(by_minus_one, 1, b))
    else:
        quotient = a // b
    return quotient.to(a.dtype)


@triton.jit
def floor_divmod_int(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    quotient = truncated_divide(a, b)
    rest = tl.sub(a, tl.mul(quotient, b, sanitize_overflow=False), sanitize_overflow=False)
    if a.dtype.is_int_signed():
        rounded_up = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
        quotient, rest = quotient - rounded_up, rest + rounded_up * b
    return quotient, rest


@triton.jit
def floor_divmod_float(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Python's divmod. floor(a / b) would not do: the quotient can round up to a whole number."""
    rest = libdevice.fmod(a, b)
    rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = libdevice.rint(divide(a - rest, b)) - rounded_up.to(a.dtype)
    ratio = divide(a, b)
    quotient = tl.where(b == 0, ratio, libdevice.copysign(quotient, ratio))
    rest = tl.where(rounded_up, rest + b, libdevice.copysign(rest, b))
    return quotient, rest


@triton.jit
def power_int(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By squaring. A negative exponent truncates the true power, so only ±1 leave anything."""
    power = tl.full(base.shape, 1, base.dtype)
    vanishes = (exponent < 0) & (base != 1) & (base.to(tl.int64) != -1)
    bits = tl.where(exponent < 0, exponent & 1, exponent)
    while tl.max(bits) > 0:
        power = tl.where((bits & 1) == 1, tl.mul(power, base, sanitize_overflow=False), power)
        base = tl.mul(base, base, sanitize_overflow=False)
        bits = bits >> 1
    return tl.where(vanishes, 0, power)


@triton.jit
def saturate(x: tl.tensor, INT: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """Float to Int. Triton leaves the conversion of NaN and of values out of range undefined."""
    too_high = x >= tl.full((), float(MOST + 1), x.dtype)
    too_low = x <= tl.full((), float(LEAST), x.dtype)
    converted = tl.where(too_high | too_low | (x != x), 0.0, x).to(INT)
    converted = tl.where(too_high, tl.full((), MOST, INT), converted)
    return tl.where(too_low, tl.full((), LEAST, INT), converted)


@triton.jit
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count that is negative or too large shifts every bit out. Triton leaves that undefined."""
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(fits, x << tl.where(fits, count, 0), 0).to(x.dtype)


@triton.jit
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """As `shift_left`, and a negative x keeps its sign."""
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    shifted = x >> tl.where(fits, count, x.dtype.primitive_bitwidth - 1)
    return tl.where(fits, shifted, shifted >> 1).to(x.dtype)
