"""Plans for attention: one launch forward, or two where keys are split, and two backward."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from triton import next_power_of_2

from gputensor.backends.cuda.gpus import MB, Gpu
from gputensor.backends.cuda.launch import Argument, CallScalar, Const, Int, Operand, Pointer
from gputensor.backends.cuda.plan import (
    Plan,
    plans,
    reads,
    size_class,
    stored_repr,
    triton_type,
    writes,
)
from gputensor.backends.cuda.planners import attention_clocks as clocks
from gputensor.backends.cuda.planners.tiling import hint_strides, tile_index_type, vector_length
from gputensor.core.dtypes import AnyDType, bf16, bool_, f64, i32, i64, u16, u32
from gputensor.core.layout import Layout, Shape, ceil_div, narrow, rounded_up
from gputensor.core.primitives import WORDS_PER_BLOCK, Attention, AttentionBackward, AttentionForm
from gputensor.triton_kernels import attention as forward
from gputensor.triton_kernels import attention_backward as backward
from gputensor.triton_kernels.attention_tiles import SCANNED, Form

# The blocks that attention's kernels may use on each architecture.
#
# All fit the shared memory, and the first of each list also fits the registers.
# None has been timed.


class AttentionConfig(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __repr__(self) -> str:
        return stored_repr("Config", self)


class Candidates(NamedTuple):
    """For each kernel, the blocks that are worth trying. The first is the default."""

    forward: list[AttentionConfig]
    query_gradient: list[AttentionConfig]
    key_gradients: list[AttentionConfig]

    @property
    def decoding(self) -> list[AttentionConfig]:
        """For the forward kernel, where one small block holds all the queries."""
        keys, stages = min(self.forward[0].keys, 64), self.forward[0].stages
        return [AttentionConfig(FEW_QUERIES, keys, warps, stages) for warps in (4, 2)]


FEW_QUERIES = 16


def _only(*configs: AttentionConfig) -> Candidates:
    return Candidates(*([config] for config in configs))


_WIDEST_HALF = _only(
    AttentionConfig(64, 32, 8, 2), AttentionConfig(32, 32, 8, 2), AttentionConfig(32, 32, 8, 2)
)

# Each table is keyed by the widest tile of a head that a row serves. Wider heads are sliced.
# With heads of 64, several programs share a multiprocessor, so that one's exponentials overlap
# another's products. With heads of 128 the products dominate, and larger blocks feed them.
_HOPPER_HALF = {
    64: Candidates(
        [
            AttentionConfig(128, 64, 8, 3),
            AttentionConfig(128, 64, 4, 3),
            AttentionConfig(64, 64, 4, 3),
            AttentionConfig(64, 128, 4, 3),
            AttentionConfig(128, 128, 8, 3),
            AttentionConfig(128, 128, 4, 3),
        ],
        [
            AttentionConfig(64, 64, 4, 3),
            AttentionConfig(128, 64, 8, 3),
            AttentionConfig(128, 32, 4, 5),
        ],
        [
            AttentionConfig(64, 64, 4, 3),
            AttentionConfig(64, 128, 8, 3),
            AttentionConfig(32, 128, 4, 5),
        ],
    ),
    128: Candidates(
        [
            AttentionConfig(128, 128, 8, 3),
            AttentionConfig(128, 64, 8, 3),
            AttentionConfig(64, 64, 4, 3),
        ],
        [AttentionConfig(128, 64, 8, 3), AttentionConfig(64, 64, 4, 2)],
        [
            AttentionConfig(32, 128, 8, 3),
            AttentionConfig(64, 128, 8, 3),
            AttentionConfig(32, 64, 4, 3),
        ],
    ),
    256: _only(
        AttentionConfig(128, 32, 8, 3),
        AttentionConfig(128, 32, 8, 2),
        AttentionConfig(32, 32, 8, 2),
    ),
}
_AMPERE_HALF = {
    64: Candidates(
        [
            AttentionConfig(128, 64, 8, 3),
            AttentionConfig(128, 64, 4, 3),
            AttentionConfig(64, 64, 4, 3),
        ],
        [
            AttentionConfig(128, 32, 4, 3),
            AttentionConfig(128, 64, 8, 3),
            AttentionConfig(64, 64, 4, 2),
        ],
        [AttentionConfig(32, 128, 8, 3), AttentionConfig(64, 64, 4, 2)],
    ),
    128: Candidates(
        [
            AttentionConfig(128, 32, 8, 3),
            AttentionConfig(128, 64, 8, 2),
            AttentionConfig(64, 64, 4, 2),
        ],
        [AttentionConfig(128, 32, 8, 2), AttentionConfig(64, 32, 4, 2)],
        [AttentionConfig(32, 64, 8, 2), AttentionConfig(32, 64, 4, 2)],
    ),
    256: _WIDEST_HALF,
}
# Dropout takes registers, and a mask takes shared memory too: these leave room for one of f32.
_HOPPER_MASKED = {
    64: Candidates(
        [AttentionConfig(64, 64, 4, 3), AttentionConfig(128, 64, 8, 3)],
        [AttentionConfig(64, 64, 4, 3), AttentionConfig(128, 64, 8, 3)],
        [AttentionConfig(64, 64, 4, 3), AttentionConfig(64, 128, 8, 3)],
    ),
    128: Candidates(
        [AttentionConfig(128, 64, 8, 2), AttentionConfig(128, 64, 8, 3)],
        [AttentionConfig(128, 64, 8, 2), AttentionConfig(128, 32, 8, 3)],
        [AttentionConfig(32, 128, 8, 3), AttentionConfig(64, 128, 8, 2)],
    ),
    256: _WIDEST_HALF,
}
_AMPERE_MASKED = {
    64: _only(
        AttentionConfig(128, 64, 8, 2),
        AttentionConfig(128, 32, 8, 2),
        AttentionConfig(32, 128, 8, 2),
    ),
    128: _only(
        AttentionConfig(128, 32, 8, 2), AttentionConfig(64, 32, 8, 2), AttentionConfig(32, 64, 8, 2)
    ),
    256: _WIDEST_HALF,
}
# Narrow loads pass through registers.
_BURDENED_HALF = {
    64: _only(
        AttentionConfig(128, 32, 8, 2),
        AttentionConfig(128, 32, 8, 2),
        AttentionConfig(32, 64, 8, 2),
    ),
    128: _only(
        AttentionConfig(128, 32, 8, 2), AttentionConfig(64, 32, 8, 2), AttentionConfig(32, 64, 8, 2)
    ),
}
_SINGLE = {
    64: _only(
        AttentionConfig(64, 32, 8, 2), AttentionConfig(64, 32, 8, 2), AttentionConfig(32, 32, 8, 2)
    ),
    128: _only(
        AttentionConfig(32, 32, 8, 2), AttentionConfig(32, 16, 8, 2), AttentionConfig(16, 32, 8, 2)
    ),
}
# For f64, and for GPUs before sm_80, on which Triton uses no tensor cores.
_SMALL = {
    64: _only(
        AttentionConfig(32, 16, 8, 1), AttentionConfig(32, 16, 8, 1), AttentionConfig(16, 32, 8, 1)
    )
}


def candidates(
    gpu: Gpu, dtype: AnyDType, width: int, burdened: bool, masked: bool, capped: bool = False
) -> tuple[int, Candidates]:
    """The widest tile, and the blocks, for heads of this width. Dropout counts as `masked`."""
    hopper = 90 <= gpu.arch < 120  # sm_120 has the matrix instructions and shared memory of sm_86
    if dtype is f64 or gpu.arch < 80:
        table = _SMALL
    elif dtype.size_in_bytes == 4:
        table = _SINGLE
    elif burdened:
        table = _BURDENED_HALF
    elif masked or (capped and not hopper):  # there a cap's tanh would spill
        table = _HOPPER_MASKED if hopper else _AMPERE_MASKED
    else:
        table = _HOPPER_HALF if hopper else _AMPERE_HALF
    # A slice is loaded beside the tile that the program holds, so it must be a narrow one.
    widest = min((most for most in table if width <= most), default=min(table))
    return widest, table[widest]


# The plans.

_NARROWEST_TILE = 16  # of tl.dot
_LARGEST_TILE = 256
_MOST_SPLITS = 256
_MERGED_COLUMNS = 32
_MOST_FLAGS = 4  # times the queries' bytes, so that memory stays linear in the length
_FEWEST_KEYS_TO_SPLIT = 512  # splits must be worth the second launch that they bring


class _AttentionOperands:
    """The operands of one attention, as the arguments that its kernels share."""

    def __init__(self, plan: Plan, form: AttentionForm, operands: tuple[Operand, ...]) -> None:
        q, k, v = operands[:3]
        (mask, offset, rng_key, starts), rest = form.optional(operands[3:])
        out, self.statistics, *gradients = rest
        packed = not gradients and q.shape[2] == 1 and q.shape[1] > k.shape[1]
        if packed:
            q, out = _packed(q, k.shape[1]), _packed(out, k.shape[1])
            mask = mask and _packed(mask, k.shape[1])
        (batches, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
        self.plan, self.compute, self.out, self.gradients = plan, q.dtype._compute, out, gradients
        self._window = form.window
        self.keys_in_sight = keys  # of all queries together, at most
        if form.window is not None:
            self.keys_in_sight = min(form.window + (0 if packed else queries - 1), keys)
        self._walked_bytes = self.keys_in_sight * (k.shape[3] + v.shape[3]) * k.dtype.size_in_bytes

        self.decoding = not gradients and queries <= FEW_QUERIES
        additive = mask is not None and mask.dtype is not bool_
        by_key = mask is not None and not any(_strides(mask)[2 if additive else 1 : 3])
        by_key &= not self.decoding  # which is too brief to search for the padding first
        tiled = [q, k, v, out, *gradients, *([mask] if mask and not by_key else [])]
        burdened = not all(x.aligned and _vector_length(x) > 1 for x in tiled)
        if mask and not (additive or by_key or burdened):
            mask = _in_words(mask)
        width = max(q.shape[3], v.shape[3])
        masked = form.masked or form.drops
        widest, self._candidates = candidates(
            plan.gpu, q.dtype, width, burdened, masked, form.capped
        )
        self._kind = f"{q.dtype} {q.shape[3]}+{v.shape[3]} causal={form.causal} burdened={burdened}"
        if not burdened:
            self._kind += (" padding" if by_key else " mask") * form.masked + " drops" * form.drops
        self._kind += " documents" * form.documents + " capped" * form.capped
        if form.window is not None:
            self._kind += f" window={size_class(form.window)}"
        self._typical_offset = keys - (1 if packed else queries)
        plan.typical_scalars = {0: q.shape[3] ** -0.5, 1: self._typical_offset}
        if form.capped:
            plan.typical_scalars[4] = 1.0
        self.slices = ceil_div(width, widest)
        key_width, self.value_width = (
            widest if self.slices > 1 else max(next_power_of_2(x.shape[3]), _NARROWEST_TILE)
            for x in (q, v)
        )
        self._operands = list(operands)
        self._beyond = _LARGEST_TILE * max(sum(_strides(x)[2:]) for x in tiled)
        if mask and by_key:
            self._beyond = max(self._beyond, SCANNED.value * _strides(mask)[3])
        self._form = {
            "key_width": key_width,
            "value_width": self.value_width,
            "sliced": self.slices > 1,
            "causal": form.causal,
            "bounded": form.documents or form.window is not None,
            "packed": packed,
            "grouped": heads > key_heads,
            "additive": additive,
            "by_key": by_key,
            "padding": by_key and not additive,
            "half": q.dtype.size_in_bytes == 2,
            "precision": "tf32" if form.allow_tf32 else "ieee",
            "compute": triton_type(self.compute),
        }
        self.dimensions: dict[str, Any] = {
            "sizes": (batches, heads, heads // key_heads, queries, keys),
            "scale": CallScalar(0, self.compute),
        }
        self.inputs: dict[str, Any] = {
            "q": self.heads(reads(q)),
            "k": self.heads(self._in_sight(k)),
            "v": self.heads(self._in_sight(v)),
            "mask": mask and _tensor(reads(mask)),
            "offset": reads(offset) if offset else CallScalar(1, i64),
            "window": form.window,
            "slope": CallScalar(4, self.compute) if form.capped else None,
            "dropout": rng_key
            and (reads(rng_key), CallScalar(2, i32), CallScalar(3, self.compute)),
        }
        self.starts = starts and (reads(starts), *_strides(starts))

    def _in_sight(self, x: Operand) -> Pointer:
        batches, heads, keys, width = x.shape
        if self.keys_in_sight == keys:
            return reads(x)
        return replace(reads(x), touched=batches * heads * self.keys_in_sight * width)

    def heads(self, pointer: Pointer) -> tuple[Argument, ...]:
        """A width that fills its tiles is a constant, which leaves their columns unmasked."""
        *tensor, width = _tensor(pointer)
        size = pointer.operand.shape[3]
        whole = size in (self._form["key_width"], self.value_width)
        return *tensor, Const(size) if whole else width

    def choose(self, role: str) -> AttentionConfig:
        """The blocks for one of the lists in `Candidates`."""
        configs: list[AttentionConfig] = getattr(self._candidates, role)
        sizes = tuple(map(size_class, self.dimensions["sizes"]))
        return self.plan.choose(f"attention {role} {self._kind} {sizes}", configs)

    def form(self, config: AttentionConfig) -> Form:
        index = tile_index_type(self._beyond, *self._operands)
        return Form(config.queries, config.keys, index=index, **self._form)

    def scratch(self, shape: Shape, dtype: AnyDType) -> Operand:
        """Padding can make it larger than any operand, and so decide the type of offsets."""
        self._operands.append(self.plan.scratch(shape, dtype))
        return self._operands[-1]

    def launch(
        self, kernel: Any, heads: int, config: AttentionConfig, more: float, **arguments: Any
    ) -> None:
        """`heads` counts those of all batches and splits. `more` is as in `step_clocks`."""
        gpu, form = self.plan.gpu, self.form(config)
        sizes = self.dimensions["sizes"]
        walks = clocks.walks(kernel, form, sizes, self._typical_offset, self._window)
        programs = heads * len(walks) * self.slices
        if not programs:
            return
        steps = [ceil_div(walk, arguments.get("splits") or 1) for walk in walks]
        if self.inputs["mask"] and not form.padding:
            more += clocks.MASK
        if self.inputs["slope"]:
            more += clocks.SOFT_CAP
        each_step = clocks.step_clocks(gpu, kernel, form, config.warps, self.slices, more)
        cached_bytes = (2 if gpu.arch in (75, 86) else 16) * MB  # about a third of L2
        rounds = ceil_div(heads * self._walked_bytes, cached_bytes)
        self.plan.launch(
            kernel,
            programs,
            clocks=clocks.launch_clocks(gpu, programs, steps, each_step),
            slices=self.slices,
            together=ceil_div(heads, max(rounds, 1)),
            warps=config.warps,
            stages=config.stages,
            FORM=form,
            **self.dimensions,
            **self.inputs,
            **arguments,
        )


@plans(Attention)
def plan_attention(plan: Plan, primitive: Attention, *operands: Operand) -> None:
    problem = _AttentionOperands(plan, primitive.form, operands)
    out = problem.out
    (batches, heads, queries, width), keys = out.shape, problem.keys_in_sight
    peaks, log_totals = map(writes, _parts(problem.statistics))
    results: dict[str, Any] = {
        "out": problem.heads(writes(out)),
        "peaks": peaks,
        "log_totals": log_totals,
    }
    config, splits = problem.choose("decoding" if problem.decoding else "forward"), 1
    if 0 < queries <= config.queries and keys >= max(_FEWEST_KEYS_TO_SPLIT, 16 * queries):
        to_fill_gpu = 2 * plan.gpu.multiprocessors // (batches * heads * problem.slices)
        splits = min(to_fill_gpu, keys // max(config.keys, 4 * queries), _MOST_SPLITS)
    # Decoding waits for memory, and slices for their products, so those would gain nothing.
    zero_peak = out.dtype is bf16 and not problem.decoding and splits <= 1 and problem.slices == 1
    zero_peak &= not 100 <= plan.gpu.arch < 120  # Triton fails on its check in tensor memory
    more = clocks.RISING_PEAK * (not zero_peak) + clocks.DRAWN_FLAG * primitive.form.drops
    walk = partial(
        problem.launch, forward.attention, config=config, more=more, starts=problem.starts
    )
    if splits <= 1:
        walk(batches * heads, splits=None, ZERO_PEAK_FIRST=zero_peak, **results)
        return

    rows = splits * batches, heads, queries
    sums, split_peaks, totals = (
        plan.scratch(shape, problem.compute) for shape in ((*rows, width), rows, rows)
    )
    walk(
        splits * batches * heads,
        splits=splits,
        ZERO_PEAK_FIRST=False,
        out=problem.heads(writes(sums)),
        peaks=writes(split_peaks),
        log_totals=writes(totals),
    )
    slices = ceil_div(width, _MERGED_COLUMNS)
    sliced: dict[str, Any] = dict.fromkeys(("key_width", "value_width"), _MERGED_COLUMNS)
    plan.launch(
        forward.merge_splits,
        batches * heads * queries * slices,
        warps=8,
        slices=slices,
        split_sums=reads(sums),
        split_peaks=reads(split_peaks),
        split_totals=reads(totals),
        splits=splits,
        SPLITS=_MOST_SPLITS,
        FORM=replace(problem.form(config), sliced=True, **sliced),
        **problem.dimensions,
        **results,
    )


@plans(AttentionBackward)
def plan_attention_backward(plan: Plan, primitive: AttentionBackward, *operands: Operand) -> None:
    problem = _AttentionOperands(plan, primitive.form, operands)
    out, (grad, q_grad, k_grad, v_grad) = problem.out, problem.gradients
    peaks, log_totals = map(reads, _parts(problem.statistics))
    query_config, key_config = map(problem.choose, ("query_gradient", "key_gradients"))
    assert query_config.queries % key_config.queries == 0  # or one would read past the other's
    (batches, heads, queries, _), keys = q_grad.shape, k_grad.shape[2]
    length = rounded_up(queries, query_config.queries)
    by_query = [problem.scratch((batches, heads, length), problem.compute) for _ in range(3)]
    runs = rounded_up(keys, query_config.keys) // WORDS_PER_BLOCK
    room = _MOST_FLAGS * queries * q_grad.shape[3] * q_grad.dtype.size_in_bytes
    flags = None
    # The second kernel loads the flags of whole blocks, of which the first may skip a part.
    is_bounded = problem.form(query_config).bounded
    if primitive.form.drops and not is_bounded and runs * length * u16.size_in_bytes <= room:
        flags = problem.scratch((batches, heads, runs, length), u16)
    bounds = []
    if primitive.form.documents:
        index = i32 if problem.form(query_config).index.is_int32() else i64
        bounds = [problem.scratch((batches, length // run), index) for run in (1, 16, 16)]
    drawing = clocks.DRAWN_FLAG * primitive.form.drops

    def shared(access: Callable[[Operand], Pointer]) -> dict[str, Any]:
        return {
            "grad": problem.heads(reads(grad)),
            "by_query": (*map(access, by_query), Int(length, _NARROWEST_TILE)),
            "bounds": tuple(map(access, bounds)) or None,
            "flags": flags and (access(flags), runs),
        }

    problem.launch(
        backward.attention_query_gradient,
        batches * heads,
        query_config,
        drawing,
        starts=problem.starts,
        out=problem.heads(reads(out)),
        peaks=peaks,
        log_totals=log_totals,
        q_grad=problem.heads(writes(q_grad)),
        **shared(writes),
    )
    problem.launch(
        backward.attention_key_gradients,
        prod(k_grad.shape[:2]),
        key_config,
        clocks.LOADED_FLAG if flags else drawing,
        k_grad=problem.heads(writes(k_grad)),
        v_grad=problem.heads(writes(v_grad)),
        **shared(reads),
    )


def _packed(x: Operand, groups: int) -> Operand:
    """(batches, heads, 1, n) as (batches, groups, heads in a group, n)."""
    (batches, heads, _, n), (across, down, _, along), offset = x.layout
    group = heads // groups
    return x.viewed(
        Layout((batches, groups, group, n), (across, group * down, down, along), offset)
    )


def _in_words(mask: Operand) -> Operand:
    """Four Bools to a u32, from which a thread tests its own without unpacking them."""
    shape, strides = mask.shape, _strides(mask)
    layout = Layout((*shape[:3], shape[3] // 4), (*(step // 4 for step in strides[:3]), 1), 0)
    return replace(mask, dtype=u32, layout=layout)


def _strides(x: Operand) -> Shape:
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides))


def _vector_length(x: Operand) -> int:
    return vector_length(x.dtype, x.shape[3], *_strides(x)) if x.strides[3] == 1 else 1


def _tensor(pointer: Pointer) -> tuple[Argument, ...]:
    x, length = pointer.operand, _vector_length(pointer.operand)
    return pointer, *hint_strides(_strides(x), length), Int(x.shape[3], length)


def _parts(statistics: Operand) -> list[Operand]:
    """The peaks and the log totals, unhinted: their alignment would vary with the length."""
    unhinted = replace(statistics, slot_aligned=False)
    return [unhinted.viewed(narrow(statistics.layout, 0, part, 1)) for part in (0, 1)]
