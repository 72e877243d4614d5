"""Finds, in Triton's IR, the parameters that a user's kernel stores through.

A GPU would not notice a store that `writes` leaves out, and backward and the compiler would go on
with wrong values. A pointer is followed only where its origin is certain.
"""

import re
from functools import lru_cache

from gputensor.backends.cuda.launch import Access, Launch, Pointer, flattened
from gputensor.core.errors import DeviceError

_VALUE = r"%[\w$.#-]+"
_KEEPING_THE_ORIGIN = (
    "addptr splat broadcast expand_dims bitcast reshape trans advance make_tensor_ptr "
    "make_tensor_descriptor"
)
_DERIVED = re.compile(rf"({_VALUE}) = tt\.(?:{'|'.join(_KEEPING_THE_ORIGIN.split())}) ({_VALUE})")
_CARRIED = re.compile(rf"({_VALUE}) = ({_VALUE})")  # into a loop
_DEFINED = re.compile(rf"({_VALUE})(?::| =|,(?=[%\w, ]* = ))")
_STORED = re.compile(
    rf"tt\.(?:store|atomic_\w+|descriptor_(?:store|reduce|scatter)) [^%]*({_VALUE})"
)


def check_declared_writes(launch: Launch, ir: str) -> None:
    named = zip(launch.kernel.arg_names, launch.arguments)
    parameters = [(name, leaf) for name, argument in named for leaf in flattened((argument,))]
    for number in _stored_through(ir):
        name, argument = parameters[number]
        if isinstance(argument, Pointer) and Access.WRITE not in argument.access:
            raise DeviceError(
                f"kernel {launch.kernel.__name__} stores through `{name}`; add {name!r} to `writes`"
            )


@lru_cache(maxsize=256)
def _stored_through(ir: str) -> list[int]:
    header, *body = ir.partition("tt.func public")[2].partition("tt.func")[0].splitlines()
    origins = {name: number for number, name in enumerate(re.findall(rf"({_VALUE}):", header))}
    stored: set[int | None] = set()
    for line in body:
        stored |= {origins.get(name) for name in _STORED.findall(line)}
        steps = _DERIVED.findall(line) + _CARRIED.findall(line)
        derived = {new: origins[old] for new, old in steps if old in origins}
        for name in _DEFINED.findall(line):  # two branches may use one name
            origins.pop(name, None)
        origins |= derived
    return sorted(number for number in stored if number is not None)
