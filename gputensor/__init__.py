"""A GPU-first tensor framework whose every kernel is Triton that you can read.

The names in `__all__` are the public API. Other modules are free to change.
"""

import importlib as _importlib
import typing as _typing
from math import inf

from gputensor import backends as _backends  # noqa: F401 (registers the devices)
from gputensor import distributed, models, nn, optim, symbolic
from gputensor.autograd.checkpoint import checkpoint
from gputensor.autograd.custom import custom_op
from gputensor.autograd.gradcheck import gradcheck
from gputensor.backends.cuda.tuning.switch import set_tuning
from gputensor.compiler import compile
from gputensor.compiler.profile import profile
from gputensor.core import dtypes as _dtypes
from gputensor.core.device import Device, default_device, set_default_device
from gputensor.core.device_control import empty_cache, memory_stats, synchronize
from gputensor.core.dtypes import DType, Kind
from gputensor.core.errors import (
    ArgumentError,
    AutogradError,
    DeviceError,
    DivisionError,
    DTypeError,
    Error,
    FormatError,
    IndexRangeError,
    KindError,
    MetaTensorError,
    OutOfMemoryError,
    ShapeError,
    TraceError,
)
from gputensor.core.grad_mode import is_grad_enabled, no_grad, set_grad_enabled
from gputensor.io import load, load_metadata, save
from gputensor.notebook import LossCurve
from gputensor.ops.generator import Generator, default_generator, manual_seed
from gputensor.ops.launching import launch
from gputensor.ops.matmul import set_matmul_precision
from gputensor.tensors import BoolTensor, DynTensor, FloatTensor, GradStore, IntTensor, Tensor
from gputensor.tensors.creation import (
    empty,
    falses,
    from_bytes,
    from_slice,
    from_vec_bool,
    from_vec_f32,
    from_vec_f64,
    from_vec_i32,
    from_vec_i64,
    from_vec_u8,
    from_vec_u32,
    full,
    ones,
    phantom,
    scalar,
    tensor,
    trues,
    zeros,
)
from gputensor.tensors.dry_runs import dry_run
from gputensor.tensors.function_forms import (
    abs,
    all,
    any,
    argmax,
    argmin,
    argsort,
    broadcast_shape,
    cat,
    ceil,
    chunk,
    clamp,
    clone,
    cos,
    cumsum,
    detach,
    einsum,
    empty_like,
    erf,
    exp,
    expm1,
    flatten,
    flip,
    floor,
    gather,
    index_add,
    index_select,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log_softmax,
    logsumexp,
    masked_fill,
    matmul,
    maximum,
    mean,
    minimum,
    narrow,
    neg,
    numel,
    ones_like,
    permute,
    prod,
    relu,
    repeat_interleave,
    reshape,
    round,
    rsqrt,
    scatter_add,
    sigmoid,
    sign,
    sin,
    softmax,
    sort,
    sqrt,
    stack,
    sum,
    tanh,
    topk,
    transpose,
    unbind,
    unsqueeze,
    where,
    zeros_like,
)
from gputensor.tensors.interop.importing import asarray, from_dlpack
from gputensor.tensors.kinds import grad, value_and_grad
from gputensor.tensors.ranges import arange, diag, eye, linspace, tril, triu
from gputensor.tensors.sampling import multinomial, rand, randint, randn, randperm
from gputensor.version import __version__

f32: DType[FloatTensor] = _dtypes.f32
f64: DType[FloatTensor] = _dtypes.f64
bf16: DType[FloatTensor] = _dtypes.bf16
f16: DType[FloatTensor] = _dtypes.f16
i64: DType[IntTensor] = _dtypes.i64
i32: DType[IntTensor] = _dtypes.i32
i16: DType[IntTensor] = _dtypes.i16
i8: DType[IntTensor] = _dtypes.i8
u32: DType[IntTensor] = _dtypes.u32
u16: DType[IntTensor] = _dtypes.u16
u8: DType[IntTensor] = _dtypes.u8
bool: DType[BoolTensor] = _dtypes.bool_
float32, float64, bfloat16, float16 = f32, f64, bf16, f16
int64, int32, int16, int8 = i64, i32, i16, i8
uint32, uint16, uint8 = u32, u16, u8
float, double, half = f32, f64, f16
long, int, short = i64, i32, i16

if _typing.TYPE_CHECKING:  # type checkers would accept every name if they saw __getattr__
    from gputensor import data, train
else:
    from gputensor.tensors import hints as _hints

    def __getattr__(name: str) -> object:
        if name in ("data", "train"):  # on first use, as they import tqdm
            return _importlib.import_module(f"gputensor.{name}")
        raise _hints.missing_function(name)


__all__ = [
    "ArgumentError",
    "AutogradError",
    "BoolTensor",
    "DType",
    "DTypeError",
    "Device",
    "DeviceError",
    "DivisionError",
    "DynTensor",
    "Error",
    "FloatTensor",
    "FormatError",
    "Generator",
    "GradStore",
    "IndexRangeError",
    "IntTensor",
    "Kind",
    "KindError",
    "LossCurve",
    "MetaTensorError",
    "OutOfMemoryError",
    "ShapeError",
    "Tensor",
    "TraceError",
    "__version__",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "bf16",
    "bfloat16",
    "bool",
    "broadcast_shape",
    "cat",
    "ceil",
    "checkpoint",
    "chunk",
    "clamp",
    "clone",
    "compile",
    "cos",
    "cumsum",
    "custom_op",
    "data",
    "default_device",
    "default_generator",
    "detach",
    "diag",
    "distributed",
    "double",
    "dry_run",
    "einsum",
    "empty",
    "empty_cache",
    "empty_like",
    "erf",
    "exp",
    "expm1",
    "eye",
    "f16",
    "f32",
    "f64",
    "falses",
    "flatten",
    "flip",
    "float",
    "float16",
    "float32",
    "float64",
    "floor",
    "from_bytes",
    "from_dlpack",
    "from_slice",
    "from_vec_bool",
    "from_vec_f32",
    "from_vec_f64",
    "from_vec_i32",
    "from_vec_i64",
    "from_vec_u8",
    "from_vec_u32",
    "full",
    "gather",
    "grad",
    "gradcheck",
    "half",
    "i8",
    "i16",
    "i32",
    "i64",
    "index_add",
    "index_select",
    "inf",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "isfinite",
    "isinf",
    "isnan",
    "launch",
    "linspace",
    "load",
    "load_metadata",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "long",
    "manual_seed",
    "masked_fill",
    "matmul",
    "maximum",
    "mean",
    "memory_stats",
    "minimum",
    "models",
    "multinomial",
    "narrow",
    "neg",
    "nn",
    "no_grad",
    "numel",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "phantom",
    "prod",
    "profile",
    "rand",
    "randint",
    "randn",
    "randperm",
    "relu",
    "repeat_interleave",
    "reshape",
    "round",
    "rsqrt",
    "save",
    "scalar",
    "scatter_add",
    "set_default_device",
    "set_grad_enabled",
    "set_matmul_precision",
    "set_tuning",
    "short",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "sort",
    "sqrt",
    "stack",
    "sum",
    "symbolic",
    "synchronize",
    "tanh",
    "tensor",
    "topk",
    "train",
    "transpose",
    "tril",
    "triu",
    "trues",
    "u8",
    "u16",
    "u32",
    "uint8",
    "uint16",
    "uint32",
    "unbind",
    "unsqueeze",
    "value_and_grad",
    "where",
    "zeros",
    "zeros_like",
]
