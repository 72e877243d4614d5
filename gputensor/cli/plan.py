"""`gputensor plan`: whether a training run fits a GPU, from a dry run of its step."""

import argparse
import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.cli import flags, settings
from gputensor.core.device import Device, default_device
from gputensor.core.device_control import memory_stats
from gputensor.data.windows import own_rows, shifted
from gputensor.markup.units import estimate_text
from gputensor.models import GPT2, GPT2Config, LanguageModel
from gputensor.tensors.dry_runs import dry_run
from gputensor.train import recipe
from gputensor.train.recipe import Settings

# For what a dry run does not see: CUDA's context, the kernels' code, and gaps in the memory pool.
_HEADROOM_BYTES = 10**9
_UNCOUNTED_STEPS = 2  # a compiled step is traced twice


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The fields are the keys of --json. Memory and work are those of one rank."""

    model: str | None
    gpu: str
    gpus: int
    shard_optimizer: bool
    dtype: str
    batch: int
    accumulate: int
    context: int
    compiled: bool
    parameters: int
    trained_parameters: int
    fits: bool
    capacity_bytes: int
    peak_bytes: int
    weight_bytes: int
    optimizer_bytes: int
    gradient_and_activation_bytes: int
    launches: int
    graph_replays: int
    bytes_moved: int
    flops: int
    collectives: int
    bytes_exchanged: int
    estimated_seconds: float
    estimated_seconds_by_kernel: dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Count the memory and the work of a step of `gputensor train` with these flags, and "
        "estimate its time. It needs Triton, but no GPU and no weights."
    )
    add = parser.add_argument
    add("--gpu", type=str.lower, choices=KNOWN_GPUS, default="h100", metavar="NAME",
        help=f"{', '.join(KNOWN_GPUS)} (default: h100)")  # fmt: skip
    add("--gpus", type=flags.gpus, default=1, metavar="N", help="ranks that share the batch")
    flags.add_shard_optimizer(parser)
    flags.add_eager(parser)
    add("--json", action="store_true", help="print one JSON object")
    add("--compile-kernels", action="store_true", help="put the step's kernels in Triton's cache")
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    forecast = _forecast(arguments)
    print(json.dumps(asdict(forecast), indent=2) if arguments.json else _described(forecast))
    return 0


def _forecast(arguments: argparse.Namespace) -> Forecast:
    gpus, shard = arguments.gpus, arguments.shard_optimizer
    with dry_run(arguments.gpu, compile_kernels=arguments.compile_kernels, gpus=gpus) as report:
        chosen = settings.for_new_run(arguments, default_device())
        model = _model_without_weights(chosen, default_device())
        chosen = recipe.within_positions(chosen, model.max_positions, bool(arguments.context))
        weight_bytes = memory_stats().allocated_bytes
        trainer = recipe.new_trainer(model, chosen, shard, compiled=not arguments.eager)
        lasting_bytes = memory_stats().allocated_bytes

        windows = np.zeros((chosen.batch, chosen.context + 1), np.int64)[own_rows()]
        for number in range(1, _UNCOUNTED_STEPS + 1):
            trainer.take_step(number, lambda _: shifted(windows, model.device))
        earlier_peak = report.peak_bytes
        report.reset()
        trainer.take_step(_UNCOUNTED_STEPS + 1, lambda _: shifted(windows, model.device))
    peak_bytes = max(earlier_peak, report.peak_bytes)
    parameters, trained_parameters = recipe.count_parameters(model)
    return Forecast(
        model=chosen.model,
        gpu=arguments.gpu,
        gpus=gpus,
        shard_optimizer=shard,
        dtype=chosen.dtype,
        batch=chosen.batch,
        accumulate=chosen.accumulate,
        context=chosen.context,
        compiled=not arguments.eager,
        parameters=parameters,
        trained_parameters=trained_parameters,
        fits=peak_bytes + _HEADROOM_BYTES <= report.capacity_bytes,
        capacity_bytes=report.capacity_bytes,
        peak_bytes=peak_bytes,
        weight_bytes=weight_bytes,
        optimizer_bytes=lasting_bytes - weight_bytes,
        gradient_and_activation_bytes=peak_bytes - lasting_bytes,
        launches=report.launches,
        graph_replays=report.graph_replays,
        bytes_moved=report.bytes_moved,
        flops=report.flops,
        collectives=report.collectives,
        bytes_exchanged=report.bytes_exchanged,
        estimated_seconds=report.estimated_seconds,
        estimated_seconds_by_kernel=report.estimated_seconds_by_kernel,
    )


def _model_without_weights(chosen: Settings, device: Device) -> LanguageModel[Any]:
    if chosen.model == "gpt2" and not os.path.isdir(chosen.model):
        return recipe.with_adapters(GPT2(GPT2Config(), chosen.dtype, device), chosen)
    return recipe.new_model(replace(chosen, from_scratch=True), device)


def _described(plan: Forecast) -> str:
    trained = plan.trained_parameters
    adapters = f", {trained:,} of them trained" if trained < plan.parameters else ""
    parts = f" in {plan.accumulate} parts" if plan.accumulate > 1 else ""
    graphs = f"{plan.graph_replays} CUDA graphs" if plan.graph_replays > 1 else "one CUDA graph"
    graph = f", nearly all in {graphs}" if plan.graph_replays else ""
    where, exchanges = plan.gpu, []
    if plan.gpus > 1:
        where = f"{plan.gpus} x {plan.gpu}; for each GPU:"
        exchanges.append(
            f"Each GPU sends and receives {_amount(plan.bytes_exchanged, 'B')} a step, in "
            f"{plan.collectives} collectives."
        )
    memory = {
        "weights": plan.weight_bytes,
        "optimizer state": plan.optimizer_bytes,
        "gradients and activations": plan.gradient_and_activation_bytes,
        "peak": plan.peak_bytes,
    }
    lines = [
        f"{plan.model or 'A byte-level Llama'} in {plan.dtype}: "
        f"{plan.parameters:,} parameters{adapters}",
        f"{'A compiled' if plan.compiled else 'An eager'} step of {plan.batch} x {plan.context} "
        f"tokens{parts}, on {where}",
        "",
        *(f"  {name:<26}{_amount(nbytes, 'B'):>10}" for name, nbytes in memory.items()),
        "",
        _verdict(plan),
        f"A step moves {_amount(plan.bytes_moved, 'B')} and does {_amount(plan.flops, 'FLOP')} in "
        f"{plan.launches:,} launches{graph}.",
        *exchanges,
        "These are counts from a dry run, not measurements.",
        "",
        estimate_text(plan.estimated_seconds_by_kernel),
        f"That would be {plan.batch * plan.context / plan.estimated_seconds:,.0f} tokens a second, "
        f"if the GPU never waited for the host{' or for other GPUs' if plan.gpus > 1 else ''}.",
    ]
    return "\n".join(lines)


def _verdict(plan: Forecast) -> str:
    capacity, headroom = _amount(plan.capacity_bytes, "B"), _amount(_HEADROOM_BYTES, "B")
    room = f"{capacity}, of which CUDA itself takes {headroom}"
    if plan.fits:
        return f"It fits in {room}."
    lasting = plan.weight_bytes + plan.optimizer_bytes
    sums = 4 * plan.trained_parameters  # of the gradients, in f32
    may_shard = plan.gpus > 1 and not plan.shard_optimizer
    if may_shard and 2 * plan.optimizer_bytes > plan.capacity_bytes:
        fix = "--shard-optimizer"
    elif lasting + sums + _HEADROOM_BYTES < plan.capacity_bytes:
        fix = "--accumulate" if plan.accumulate * plan.gpus < plan.batch else "a smaller --context"
    elif lasting + sums // 2 + _HEADROOM_BYTES < plan.capacity_bytes and plan.dtype == "bf16":
        fix = "a smaller --batch without --accumulate,"  # whose gradients stay halves
    else:
        lora_may_help = plan.model and plan.trained_parameters == plan.parameters
        fix = "--lora" if lora_may_help else "a smaller model"
    return f"It does not fit in {room}; try {fix} or a larger GPU."


def _amount(count: int, unit: str) -> str:
    prefixes = ("", "k", "M", "G", "T", "P")
    power = min((len(str(count)) - 1) // 3, len(prefixes) - 1)
    return f"{count / 1000**power:.2f} {prefixes[power]}{unit}"
