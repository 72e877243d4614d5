"""Plans for attention: one launch forward, or two where keys are split, and two backward."""

from dataclasses import replace
from math import prod
from typing import Any

from triton import next_power_of_2

from gputensor.backends.cuda.gpus import MB
from gputensor.backends.cuda.launch import Argument, CallScalar, Const, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, plans, reads, size_class, triton_type, writes
from gputensor.backends.cuda.planners.attention_configs import FEW_QUERIES, Config, candidates
from gputensor.backends.cuda.planners.tiling import hint_strides, tile_index_type, vector_length
from gputensor.core.dtypes import bool_, i32, i64
from gputensor.core.fused.attention import Attention, AttentionBackward, AttentionForm
from gputensor.core.layout import Layout, Shape, narrow
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import attention as forward
from gputensor.triton_kernels import attention_backward as backward
from gputensor.triton_kernels.attention_tiles import Form

_NARROWEST_TILE = 16  # of tl.dot
_LARGEST_TILE = 256
_MOST_SPLITS = 256
_MERGED_COLUMNS = 32
_FEWEST_KEYS_TO_SPLIT = 512  # splits must be worth the second launch that they bring


class _Problem:
    """The operands of one attention, as the arguments that its kernels share."""

    def __init__(self, plan: Plan, form: AttentionForm, operands: tuple[Operand, ...]) -> None:
        q, k, v = operands[:3]
        (mask, offset, ticket), (out, self.statistics, *gradients) = form.optional(operands[3:])
        packed = not gradients and q.shape[2] == 1 and q.shape[1] > k.shape[1]
        if packed:
            q, out = _packed(q, k.shape[1]), _packed(out, k.shape[1])
            mask = mask and _packed(mask, k.shape[1])
        (batches, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
        self.plan, self.compute, self.out, self.gradients = plan, q.dtype._compute, out, gradients
        self._walked_bytes = keys * (k.shape[3] + v.shape[3]) * k.dtype.size_in_bytes

        tiled = [q, k, v, out, *gradients, *([mask] if mask else [])]
        wide_loads = all(x.aligned and _vector_length(x) > 1 for x in tiled)
        burdened = form.masked or form.drops or not wide_loads
        width = max(q.shape[3], v.shape[3])
        widest, self._candidates = candidates(plan.gpu, q.dtype, width, burdened)
        self._kind = f"{q.dtype} {q.shape[3]}+{v.shape[3]} causal={form.causal} burdened={burdened}"
        plan.typical_scalars = {0: q.shape[3] ** -0.5, 1: keys - (1 if packed else queries)}
        self.slices = ceil_div(width, widest)
        key_width, self.value_width = (
            widest if self.slices > 1 else max(next_power_of_2(x.shape[3]), _NARROWEST_TILE)
            for x in (q, v)
        )
        beyond = _LARGEST_TILE * max(sum(_strides(x)[2:]) for x in tiled)
        self._form = {
            "key_width": key_width,
            "value_width": self.value_width,
            "sliced": self.slices > 1,
            "causal": form.causal,
            "packed": packed,
            "additive": mask is not None and mask.dtype is not bool_,
            "precision": "tf32" if form.allow_tf32 else "ieee",
            "compute": triton_type(self.compute),
            "index": tile_index_type(beyond, *operands),
        }
        self.dimensions: dict[str, Any] = {
            "sizes": (batches, heads, heads // key_heads, queries, keys),
            "scale": CallScalar(0, self.compute),
        }
        self.inputs: dict[str, Any] = {
            "q": self.heads(reads(q)),
            "k": self.heads(reads(k)),
            "v": self.heads(reads(v)),
            "mask": mask and _tensor(reads(mask)),
            "offset": reads(offset) if offset else CallScalar(1, i64),
            "dropout": ticket and (reads(ticket), CallScalar(2, i32), CallScalar(3, self.compute)),
        }

    def heads(self, pointer: Pointer) -> tuple[Argument, ...]:
        """A width that fills its tiles is a constant, which leaves their columns unmasked."""
        *tensor, width = _tensor(pointer)
        size = pointer.operand.shape[3]
        whole = size in (self._form["key_width"], self.value_width)
        return *tensor, Const(size) if whole else width

    def choose(self, role: str) -> Config:
        """The blocks for one of the lists in `Candidates`."""
        configs: list[Config] = getattr(self._candidates, role)
        sizes = tuple(map(size_class, self.dimensions["sizes"]))
        return self.plan.choose(f"attention {role} {self._kind} {sizes}", configs)

    def form(self, config: Config) -> Form:
        return Form(config.queries, config.keys, **self._form)

    def launch(
        self, kernel: Any, heads: int, blocks: int, config: Config, **arguments: Any
    ) -> None:
        """`heads` counts those of all batches, and each has `blocks`."""
        cached_bytes = (2 if self.plan.gpu.arch in (75, 86) else 16) * MB  # about a third of L2
        rounds = ceil_div(heads * self._walked_bytes, cached_bytes)
        self.plan.launch(
            kernel,
            heads * blocks * self.slices,
            slices=self.slices,
            together=ceil_div(heads, max(rounds, 1)),
            warps=config.warps,
            stages=config.stages,
            FORM=self.form(config),
            **self.dimensions,
            **self.inputs,
            **arguments,
        )


@plans(Attention)
def plan_attention(plan: Plan, primitive: Attention, *operands: Operand) -> None:
    problem = _Problem(plan, primitive.form, operands)
    out = problem.out
    (batches, heads, queries, width), keys = out.shape, operands[1].shape[2]
    peaks, log_totals = map(writes, _parts(problem.statistics))
    results: dict[str, Any] = {
        "out": problem.heads(writes(out)),
        "peaks": peaks,
        "log_totals": log_totals,
    }
    config, splits = problem.choose("decoding" if queries <= FEW_QUERIES else "forward"), 1
    blocks = ceil_div(queries, config.queries)
    if blocks == 1 and keys >= max(_FEWEST_KEYS_TO_SPLIT, 16 * queries):
        to_fill_gpu = 2 * plan.gpu.multiprocessors // (batches * heads * problem.slices)
        splits = min(to_fill_gpu, keys // max(config.keys, 4 * queries), _MOST_SPLITS)
    if splits <= 1:
        problem.launch(forward.attention, batches * heads, blocks, config, splits=None, **results)
        return

    rows = splits * batches, heads, queries
    sums, split_peaks, totals = (
        plan.scratch(shape, problem.compute) for shape in ((*rows, width), rows, rows)
    )
    problem.launch(
        forward.attention,
        splits * batches * heads,
        blocks,
        config,
        splits=splits,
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
    problem = _Problem(plan, primitive.form, operands)
    out, (grad, q_grad, k_grad, v_grad) = problem.out, problem.gradients
    peaks, log_totals = map(reads, _parts(problem.statistics))
    shared = {"grad": problem.heads(reads(grad)), "peaks": peaks, "log_totals": log_totals}
    alongs = plan.scratch(out.shape[:3], problem.compute)
    config = problem.choose("query_gradient")
    problem.launch(
        backward.attention_query_gradient,
        prod(q_grad.shape[:2]),
        ceil_div(q_grad.shape[2], config.queries),
        config,
        out=problem.heads(reads(out)),
        alongs=writes(alongs),
        q_grad=problem.heads(writes(q_grad)),
        **shared,
    )
    config = problem.choose("key_gradients")
    problem.launch(
        backward.attention_key_gradients,
        prod(k_grad.shape[:2]),
        ceil_div(k_grad.shape[2], config.keys),
        config,
        alongs=reads(alongs),
        k_grad=problem.heads(writes(k_grad)),
        v_grad=problem.heads(writes(v_grad)),
        **shared,
    )


def _packed(x: Operand, groups: int) -> Operand:
    """(batches, heads, 1, n) as (batches, groups, heads in a group, n)."""
    (batches, heads, _, n), (across, down, _, along), offset = x.layout
    group = heads // groups
    return x.viewed(
        Layout((batches, groups, group, n), (across, group * down, down, along), offset)
    )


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
