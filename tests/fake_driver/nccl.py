"""A stand-in for libnccl, under CuPy's real bindings. The bytes really travel, over MPI.

    mpiexec -n 2 python -m tests.fake_driver -m tests.fake_driver.nccl -m pytest ...

It holds each call to what nccl.h and NCCL's user guide ask: the GPU that is selected, the stream,
whole live buffers that overlap only as an in-place call may, and the same calls on all ranks.
A small C library forwards the calls, so this needs a C compiler.
"""

import ctypes
import re
import runpy
import secrets
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from mpi4py import MPI

from tests.fake_driver.errors import Failure, Misuse
from tests.fake_driver.machine import current
from tests.fake_driver.streams import Touch

# ncclDataType_t, ncclRedOp_t and ncclResult_t, as nccl.h numbers them.
_DTYPES = dict(enumerate(["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]))
_SUM = 0
_INVALID_USAGE, REMOTE_ERROR, TIMEOUT = 5, 6, 8
_ID_BYTES = 128

_WORDS = ", ".join(f"long {name}" for name in "abcdefg")
_SOURCE = f"""
typedef struct {{ char bytes[{_ID_BYTES}]; }} Id;
long (*serve)(const char *, long, long, long, long, long, long, long);
const char *ncclGetErrorString(int status) {{ return "an error of the stand-in"; }}
long ncclCommInitRankConfig(long comm, int size, Id id, int rank, long config) {{
    return serve("ncclCommInitRank", comm, size, (long)&id, rank, 0, 0, 0);
}}
"""
_FORWARDER = 'long {0}({1}) {{ return serve("{0}", a, b, c, d, e, f, g); }}\n'


def _int(word):
    """The upper half of a register that holds a C int is undefined."""
    return ctypes.c_int(word).value


class Nccl:
    """Each method named as a function of NCCL's replaces it. Any other call is a misuse."""

    def __init__(self, machine):
        self._machine, self._wire = machine, MPI.COMM_WORLD.Dup()
        self._device = self._handle = self._stream = self._id = None
        self.calls = []  # each collective's name, count and dtype
        self.async_status = 0

    def serve(self, name, *words):
        name = name.decode()

        def call():
            if not hasattr(self, name):
                raise Misuse(f"the stand-in has no {name}")
            method = getattr(self, name)
            method(*words[: method.__code__.co_argcount - 1])

        try:
            # The watcher's poll must not wait for the lock that a long kernel holds.
            call() if name == "ncclCommGetAsyncError" else self._machine.serve(call)
        except Failure:
            return _INVALID_USAGE
        return 0

    def ncclGetVersion(self, out):
        ctypes.c_int.from_address(out).value = 22501

    def ncclGetUniqueId(self, out):
        self._id = b"\0\xff" + secrets.token_bytes(_ID_BYTES - 2)
        ctypes.memmove(out, self._id, _ID_BYTES)

    def ncclCommInitRank(self, out, size, unique, rank):
        device = self._machine.driver_device()
        given = self._wire.allgather((size, rank, ctypes.string_at(unique, _ID_BYTES)))
        made = [each for each in self._wire.allgather(self._id) if each]
        if len(made) != 1 or given != [(len(given), n, made[0]) for n in range(len(given))]:
            raise Misuse("the ranks do not give one id, their number, and each its own rank")
        if len(set(self._wire.allgather(device))) != size:
            raise Misuse("two ranks have one GPU")
        self._device, self._handle = device, self._machine.add(self)
        ctypes.c_size_t.from_address(out).value = self._handle

    def ncclCommGetAsyncError(self, comm, out):
        self._machine.get(comm, Nccl)
        ctypes.c_int.from_address(out).value = self.async_status

    def ncclCommDestroy(self, comm):
        if self._stream and self._stream.waiting:
            raise Misuse("a communicator is destroyed while its stream has work")
        self.ncclCommAbort(comm)

    def ncclCommAbort(self, comm):
        self._machine.get(comm, Nccl)
        self._machine.destroy(comm)

    def ncclAllReduce(self, source, target, count, dtype, op, comm, stream):
        self._check_sum(op)
        call = "AllReduce", count, _int(dtype)
        self._queue(call, comm, stream, (source, count), (target, count), 0, sum)

    def ncclReduceScatter(self, source, target, count, dtype, op, comm, stream):
        self._check_sum(op)
        call, start = ("ReduceScatter", count, _int(dtype)), count * self._wire.rank
        buffers = (source, count * self._wire.size), (target, count)
        self._queue(call, comm, stream, *buffers, start, lambda xs: sum(xs)[start : start + count])

    def ncclAllGather(self, source, target, count, dtype, comm, stream):
        call, start = ("AllGather", count, _int(dtype)), -count * self._wire.rank
        buffers = (source, count), (target, count * self._wire.size)
        self._queue(call, comm, stream, *buffers, start, np.concatenate)

    def ncclBroadcast(self, source, target, count, dtype, root, comm, stream):
        call = "Broadcast", count, _int(dtype), _int(root)
        self._queue(call, comm, stream, (source, count), (target, count), 0, lambda xs: xs[call[3]])

    def _check_sum(self, op):
        if _int(op) != _SUM:
            raise Misuse(f"the stand-in has no reduction {_int(op)}")

    def _queue(self, call, comm, stream, source, target, in_place_shift, combine):
        """A buffer is an address and a count. In place, the target is so many elements on."""
        machine, name, dtype = self._machine, f"nccl{call[0]}", np.dtype(_DTYPES[call[2]])
        machine.get(comm, Nccl)
        if machine.driver_device() != self._device:
            raise Misuse(f"{name} is called with another GPU selected")
        stream = machine.stream(stream, self._device)
        if stream.kind == "null" or stream.capture or stream is not (self._stream or stream):
            raise Misuse(f"{name} is captured, or is not on the device's one stream")
        self._stream = stream
        touches = [
            Touch(address, address + count * dtype.itemsize, writes)
            for (address, count), writes in ((source, False), (target, True))
        ]
        for touch in touches:
            machine.memory.check(touch.start, touch.end, self._device)
        in_place = target[0] - source[0] == in_place_shift * dtype.itemsize
        if touches[0].conflicts(touches[1]) and not in_place:
            raise Misuse(f"the buffers of {name} overlap, but not as in place")
        if len(set(calls := self._wire.allgather(call))) > 1:
            raise Misuse(f"the ranks' calls differ: {calls}")
        self.calls.append((call[0], call[1], dtype.name))

        def action():
            sent = ctypes.string_at(touches[0].start, touches[0].end - touches[0].start)
            with np.errstate(all="ignore"):
                result = combine([np.frombuffer(x, dtype) for x in self._wire.allgather(sent)])
            ctypes.memmove(target[0], result.tobytes(), touches[1].end - touches[1].start)

        machine.queue.submit(stream, name, touches, action)
        # Work runs here only when it is waited for, and the other ranks cannot wait for this one's.
        machine.queue.wait(stream.clock)


def install(machine):
    """`machine.nccl` is the stand-in."""
    from cupy.cuda import runtime

    bindings = Path(find_spec("cupy_backends.cuda.libs.nccl").origin).read_bytes()
    names = {name.decode() for name in re.findall(rb"(?<=\0)nccl[A-Z][A-Za-z]+(?=\0)", bindings)}
    source = _SOURCE + "".join(
        _FORWARDER.format(n, _WORDS) for n in names if f"{n}(" not in _SOURCE
    )
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libnccl.so.2"
        compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-xc", "-", "-o", path]
        subprocess.run(compiler, input=source, text=True, check=True)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    machine.nccl = Nccl(machine)
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 7)
    machine.nccl.callback = signature(machine.nccl.serve)
    ctypes.c_void_p.in_dll(library, "serve").value = ctypes.cast(
        machine.nccl.callback, ctypes.c_void_p
    ).value
    runtime.deviceGetPCIBusId = lambda index: f"0000:{index:02x}:00.0"


if __name__ == "__main__":
    install(current())
    _, kind, *sys.argv = sys.argv
    if kind == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        exec(sys.argv[0], {"__name__": "__main__"})
