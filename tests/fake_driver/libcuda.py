"""A stand-in for libcuda.so.1. Discovery and CuPy 14.2 both open it through ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

from tests.fake_driver.errors import Failure, Misuse, Status

_FIRST_CONTEXT = 0x7E00_0000_0000
_DEVICE_HANDLE = 40  # a CUdevice need not be the GPU's number
_NAMES = {
    status: ctypes.create_string_buffer(b"CUDA_ERROR_" + status.name.encode()) for status in Status
}
_INT, _HANDLE = POINTER(c_int), POINTER(c_size_t)


def install(machine):
    library, open_library = make_library(machine), ctypes.CDLL

    class Loader(open_library):
        def __new__(cls, name, *arguments, **settings):
            return library if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # CuPy keeps bare function pointers
    ctypes.CDLL = Loader
    _replace_bindings(library)


def _replace_bindings(library):
    """From 14.3, CuPy reaches the driver through the capsules of the cuda-bindings package."""
    try:
        from cuda.bindings import cydriver
    except ImportError:
        return
    python = ctypes.PyDLL(None)
    python.PyCapsule_GetName.restype = c_void_p
    python.PyCapsule_New.restype = ctypes.py_object
    capsules = cydriver.__pyx_capi__
    for name, function in vars(library).items():
        if name in capsules:
            python.Py_IncRef(old := ctypes.py_object(capsules[name]))  # it owns the signature
            signature = c_void_p(python.PyCapsule_GetName(old))
            capsules[name] = python.PyCapsule_New(function, signature, None)


def make_library(machine):
    library = SimpleNamespace()

    def export(name, types, function, answers=False):
        """With `answers`, the first parameter receives what `function` returns."""

        def entry(*arguments):
            try:
                result = machine.serve(function, *arguments[answers:])
            except Failure as failure:
                return failure.status
            if answers:
                arguments[0][0] = result
            return 0

        setattr(library, name, ctypes.CFUNCTYPE(c_int, *types)(entry))

    def init(_flags):
        if machine.init_status:
            raise Failure(machine.init_status)

    def gpu(device):
        if device < _DEVICE_HANDLE:
            raise Misuse("a GPU's number is used as its CUdevice")
        return machine.gpus[device - _DEVICE_HANDLE]

    def attribute(number, device):
        _, arch, multiprocessors, shared_memory = gpu(device)
        return {16: multiprocessors, 75: arch // 10, 76: arch % 10, 97: shared_memory}[number]

    def name(buffer, length, device):
        text = gpu(device).name.encode()[: length - 1] + b"\0"
        ctypes.memmove(buffer, text, len(text))

    def retain_context(device):
        machine.create_context(device - _DEVICE_HANDLE)
        return _FIRST_CONTEXT + device - _DEVICE_HANDLE

    def current_context():
        return 0 if machine.thread.context is None else _FIRST_CONTEXT + machine.thread.context

    def set_context(handle):
        if handle and handle - _FIRST_CONTEXT not in machine.contexts:
            raise Misuse(f"{handle:#x} is no context")
        machine.thread.context = handle - _FIRST_CONTEXT if handle else None

    def memory_info(free, total):
        if machine.thread.context is None:
            raise Misuse("cuMemGetInfo needs a current context")
        total[0] = machine.memory.capacity
        free[0] = total[0] - machine.memory.used[machine.thread.context]

    def error_name(status, answer):
        answer[0] = ctypes.addressof(_NAMES[status])
        return 0

    def kernels(method):
        return lambda *arguments: getattr(machine.kernels, method)(*arguments)

    major, minor = machine.driver
    export("cuInit", [c_uint], init)
    export("cuDriverGetVersion", [_INT], lambda: 1000 * major + 10 * minor, True)
    export("cuDeviceGetCount", [_INT], lambda: len(machine.gpus), True)
    export("cuDeviceGet", [_INT, c_int], lambda index: index + _DEVICE_HANDLE, True)
    export("cuDeviceGetName", [c_void_p, c_int, c_int], name)
    export("cuDeviceGetAttribute", [_INT, c_int, c_int], attribute, True)
    export("cuDeviceTotalMem_v2", [_HANDLE, c_int], lambda _: machine.memory.capacity, True)
    export("cuMemGetInfo_v2", [POINTER(c_size_t)] * 2, memory_info)
    export("cuDevicePrimaryCtxRetain", [POINTER(c_void_p), c_int], retain_context, True)
    export("cuCtxGetCurrent", [_HANDLE], current_context, True)
    export("cuCtxSetCurrent", [c_size_t], set_context)
    export("cuModuleLoadData", [_HANDLE, c_size_t], kernels("load"), True)
    export("cuModuleGetFunction", [_HANDLE, c_size_t, c_char_p], kernels("function"), True)
    export("cuFuncSetAttribute", [c_size_t, c_int, c_int], kernels("set_attribute"))
    export("cuLaunchKernel", [c_size_t, *[c_uint] * 7, *[c_size_t] * 3], kernels("launch"))
    export("cuLaunchKernelEx", [c_void_p] * 4, kernels("launch_ex"))
    library.cuGetErrorName = ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(error_name)
    library.cuGetErrorString = library.cuGetErrorName
    return library
