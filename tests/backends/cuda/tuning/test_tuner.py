"""The tuner, on an emulated GPU whose clock is made up: each launch costs what a test says."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import triton

import gputensor as gt
from gputensor.backends.cuda.backend import CudaBackend
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.compiling.miscompiles import MiscompileError
from gputensor.backends.cuda.emulator.runtime import EmulatedRuntime
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const, Int
from gputensor.backends.cuda.planners.attention import AttentionConfig
from gputensor.backends.cuda.planners.matmul_choice import Specialized
from gputensor.backends.cuda.tuning import cache, tuner
from gputensor.core.device import DEVICE_TYPES, Device, DeviceType
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import argument

GPU = KNOWN_GPUS["h100"]._replace(multiprocessors=2)
VALUES = np.random.default_rng(0).integers(-3, 4, (2, 48, 48)).astype(np.float32)

# Version 1 of both stored formats, for `product` below.
PROBLEM = (
    "matmul Problem(dtype=gt.bf16, batches=1, m=48, n=48, k=48, tf32=False, "
    "transposed=(False, False), wide_loads=True, wide_stores=True, describable=True, "
    "row_sums=False, epilogue=Epilogue(steps=0, stored=2, loaded=0, has_extras=False))"
)
CHOICE = (
    "Choice(config=Config(m=128, n=256, k=64, warps=8, stages=4, rate=1700, resident=1), splits=1)"
)
ENTRY = {"version": 1, "problem": PROBLEM, "choice": CHOICE}
TABLE = {"version": 1, "measured_on": "nothing", "choices": {PROBLEM: CHOICE}}


def blocks(launch):
    names = ("BLOCK_M", "BLOCK_N")
    return launch.kernel.__name__, *(argument(launch, name).value for name in names), launch.stages


DEFAULT, FAVOURED = ("matmul", 64, 64, 4), ("matmul_persistent", 128, 256, 4)


class Clocked(EmulatedRuntime):
    """Timed graphs are costed, not run. `launched` has every launch that was run singly."""

    def __init__(self):
        super().__init__(GPU)
        self.cost = lambda launch: 1 if blocks(launch) == FAVOURED else 2
        self.spoil = lambda launch: launch
        self.launched, self.timings, self._now, self._costing = [], 0, 0, False

    def prepare(self, launch):
        launcher = super().prepare(self.spoil(launch))
        return lambda *call: (self.launched.append(launch), launcher(*call))

    def capture(self, launches):
        replay = super().capture(launches)
        if launches[0] not in launches[1:]:  # a compiled function's
            return replay

        def costed():
            self._now += sum(self.cost(bound.launch) for bound in launches)

        return costed

    def timed(self, work):
        start = self._now
        work()
        seconds = self._now - start
        self.timings += seconds > 0
        return lambda: seconds


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a GPU that remembers nothing, as in a new process."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def fresh():
        runtime, name = Clocked(), f"clocked-{len(DEVICE_TYPES)}"
        DEVICE_TYPES[name] = DeviceType(lambda device: CudaBackend(device, runtime))
        return Device(name), runtime

    gt.set_tuning(True)
    yield fresh
    gt.set_tuning(False)


def product(device, runtime):
    """The blocks that a product used, which is exact in any order."""
    a, b = (gt.tensor(x, dtype=gt.bf16, device=device) for x in VALUES)
    got = a @ b
    used = blocks(runtime.launched[-1])
    np.testing.assert_array_equal(got.cast(gt.f32).numpy(), VALUES[0] @ VALUES[1])
    return used


def test_the_fastest_is_used_and_kept_and_only_while_tuning(start):
    gpu = start()
    assert product(*gpu) == FAVOURED
    assert json.loads(cache.path_of(GPU, PROBLEM).read_text()) == ENTRY

    later = start()
    assert (product(*later), later[1].timings) == (FAVOURED, 0)
    gt.set_tuning(False)
    assert [product(*gpu), product(*later), product(*start())] == [DEFAULT] * 3


def test_a_gain_within_the_noise_changes_nothing(start):
    device, runtime = start()
    runtime.cost = lambda launch: 99 if blocks(launch) == FAVOURED else 100
    assert product(device, runtime) == DEFAULT


def test_nearby_sizes_are_timed_once(start):
    device, runtime = start()
    weight = gt.ones((16, 16), dtype=gt.bf16, device=device)
    counts = []
    for rows in (65, 72, 73):
        gt.ones((rows, 16), dtype=gt.bf16, device=device) @ weight
        counts.append(runtime.timings)
    assert 0 < counts[0] == counts[1] < counts[2]


def with_argument(launch, name, value):
    arguments = list(launch.arguments)
    arguments[launch.kernel.arg_names.index(name)] = value
    return replace(launch, arguments=tuple(arguments))


@pytest.mark.parametrize(
    "fault", [("k", Int(40)), ("m", Int(47)), ("B_TRANSPOSED", Const(True))], ids=lambda f: f[0]
)
def test_a_fast_candidate_with_wrong_or_missing_results_is_passed_over(start, fault):
    device, runtime = start()
    runner_up = ("matmul", 128, 128, 3)
    runtime.cost = lambda launch: {FAVOURED: 1, runner_up: 2}.get(blocks(launch), 3)
    runtime.spoil = lambda x: with_argument(x, *fault) if is_favoured(x) else x
    with pytest.warns(UserWarning, match="passes over .*n=256.* whose results differ"):
        assert product(device, runtime) == runner_up


def is_favoured(launch):
    return launch.kernel.__name__.startswith("matmul") and blocks(launch) == FAVOURED


def test_a_candidate_that_does_not_fit_is_left_out(start):
    def refuse(launch):
        if is_favoured(launch):
            raise gt.DeviceError("too much shared memory")
        return launch

    device, runtime = start()
    runtime.spoil = refuse
    assert product(device, runtime) == DEFAULT


def test_without_room_to_tune_the_op_still_runs(start, monkeypatch):
    device, runtime = start()
    a, allocate = gt.tensor(VALUES[0], dtype=gt.bf16, device=device), runtime.allocate
    allowed = iter([True])  # the result

    def scarce(nbytes):
        if not next(allowed, False):
            raise MemoryError
        return allocate(nbytes)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="no room"):
        patch.setattr(runtime, "allocate", scarce)
        a @ a
    assert blocks(runtime.launched[-1]) == DEFAULT
    assert not cache.path_of(GPU, PROBLEM).exists()


def test_tuning_leaves_random_numbers_memory_and_a_waiting_error_alone(start):
    outcomes = []
    for tuning in (True, False):
        gt.set_tuning(tuning)
        device, runtime = start()
        with device:
            gt.manual_seed(0)
            x = gt.tensor(VALUES[0], dtype=gt.bf16)
            x[[0, 99]]
            results = x @ x, gt.rand(4)
            with pytest.raises(gt.IndexRangeError, match="99"):
                gt.synchronize(device)
            values = [each.cast(gt.f32).tolist() for each in (x, *results)]
            outcomes.append((values, gt.memory_stats(device).peak_bytes))
        assert (runtime.timings > 0) == tuning
    assert outcomes[0] == outcomes[1]


def test_a_compiled_function_is_tuned_with_its_epilogue(start):
    device, runtime = start()
    runtime.cost = lambda launch: 1 if launch.kernel.__name__ == "matmul_persistent" else 2
    x, w = (gt.tensor(each, dtype=gt.bf16, device=device) for each in VALUES)
    layer = gt.compile(lambda x: (x @ w * 0.5 + w).relu())
    expected = np.maximum(VALUES[0] @ VALUES[1] * 0.5 + VALUES[1], 0)
    for tuning, kernel in ((False, "matmul"), (True, "matmul_persistent")):
        gt.set_tuning(tuning)
        for _ in range(3):
            np.testing.assert_array_equal(layer(x).cast(gt.f32).numpy(), expected)
        products = [x.kernel.__name__ for x in runtime.launched if x.multiply_adds]
        assert products[-1] == kernel


def test_experts_are_timed_on_a_real_routing(start, monkeypatch):
    (device, runtime), defaults, results, uploads = start(), set(), [], []
    runtime.cost = lambda launch: 1 + (variant_of(launch) in defaults)
    layer = gt.nn.Experts(3, 16, 16, device, gt.f32)
    ids, upload = gt.tensor(np.arange(24).reshape(12, 2) % 3, device=device), runtime.upload
    monkeypatch.setattr(runtime, "upload", lambda *a: uploads.append(a[1].tobytes()) or upload(*a))
    for tuning in (False, True):
        gt.set_tuning(tuning)
        x = gt.tensor(VALUES[0, :12, :16], device=device)
        with warnings.catch_warnings(action="error"):
            out = layer(x, ids, x[:, :2])
            results.append(out.backward(out.detach())[layer.gate_up_proj].numpy())
        last = [each for each in runtime.launched if "ragged" in each.kernel.__name__][-1]
        assert variant_of(last) not in defaults
        defaults = set(map(variant_of, runtime.launched))
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-3)
    assert np.array([8, 16, 24]).tobytes() in uploads


def attending(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def convolving(x):
    return F.conv2d(x.reshape(1, 16, 8, 5), x.reshape(-1)[:256].reshape(16, 16, 1, 1))


@pytest.mark.parametrize(
    ("op", "kernels"),
    [
        (attending, {"attention", "attention_query_gradient", "attention_key_gradients"}),
        (convolving, {"convolve", "correlate"}),
    ],
)
def test_attention_and_convolution_are_tuned_forward_and_backward(start, op, kernels):
    device, runtime = start()
    results, used, defaults = [], [], set()
    runtime.cost = lambda launch: 1 + (variant_of(launch) in defaults)
    for tuning in (False, True):
        gt.set_tuning(tuning)
        x = gt.tensor(VALUES[0, :40, :16] / 4, dtype=gt.bf16, device=device, requires_grad=True)
        with warnings.catch_warnings(action="error"):
            out = op(x.reshape(1, 1, 40, 16))
            grad = out.backward(out.detach())[x]
        defaults = defaults or set(map(variant_of, runtime.launched))
        used.append({each.kernel.__name__: variant_of(each) for each in runtime.launched})
        results.append([each.detach().cast(gt.f32).numpy() for each in (out, grad)])
    assert {name for name in used[0] if used[0][name] != used[1][name]} == kernels
    for untuned, tuned in zip(*results):
        np.testing.assert_allclose(tuned, untuned, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "text",
    ["", '{"version": 1', "[" * 5000, "\udcff", "[]", json.dumps(ENTRY | {"version": 2})],
    ids=range(6),
)
def test_a_damaged_entry_is_timed_again_and_mended(start, text):
    path = cache.path_of(GPU, PROBLEM)
    path.parent.mkdir()
    path.write_text(text, errors="surrogateescape")
    assert product(*start()) == FAVOURED
    assert [json.loads(file.read_text()) for file in path.parent.iterdir()] == [ENTRY]


def test_a_stored_choice_that_is_no_candidate_is_not_used(start):
    cache.remember(GPU, PROBLEM, CHOICE.replace("stages=4", "stages=40"))
    assert product(*start()) == DEFAULT


def test_a_cache_that_cannot_be_written_is_no_error(start):
    cache.path_of(GPU, PROBLEM).parent.touch()
    assert product(*start()) == FAVOURED


def test_processes_that_tune_at_once_agree_on_the_first_choice(start):
    assert [cache.remember(GPU, PROBLEM, choice) for choice in "ab"] == ["a", "a"]


def test_an_entry_is_for_one_gpu_triton_and_source(start, monkeypatch):
    paths = {cache.path_of(gpu, PROBLEM) for gpu in (GPU, KNOWN_GPUS["h100"], KNOWN_GPUS["h200"])}
    monkeypatch.setattr(triton, "__version__", "0.1")
    paths.add(cache.path_of(GPU, PROBLEM))
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len({*paths, cache.path_of(GPU, PROBLEM)}) == 5


def test_a_shipped_table_serves_untuned_runs(start, monkeypatch, tmp_path):
    gt.set_tuning(False)
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    assert json.loads(cache.table_text({PROBLEM: CHOICE}, "nothing")) == TABLE
    (tmp_path / "sm_90x2.json").write_text(json.dumps(TABLE))
    cache.measured_choices.cache_clear()
    try:
        assert product(*start()) == FAVOURED
    finally:
        cache.measured_choices.cache_clear()


def test_devices_without_a_clock_are_not_tuned(start, tmp_path):
    with gt.dry_run("h100") as report:
        gt.ones((48, 48), dtype=gt.bf16) @ gt.ones((48, 48), dtype=gt.bf16)
    assert report.kernels["matmul"] == 1
    assert not list(tmp_path.glob("gputensor-tuning"))


def test_only_a_bool_switches_it():
    with pytest.raises(gt.DTypeError, match="set_tuning: use True or False, not 'off'"):
        gt.set_tuning("off")


def refusing(gpu, is_refused):
    def spoil(launch):
        if "BLOCK_M" in launch.kernel.arg_names and is_refused(blocks(launch)):
            raise MiscompileError("its defect")
        return launch

    gpu[1].spoil = spoil
    return gpu


@pytest.mark.parametrize(("refused", "used"), [(FAVOURED, DEFAULT), (DEFAULT, FAVOURED)])
def test_a_miscompiled_candidate_is_named_and_passed_over(start, refused, used):
    with pytest.warns(UserWarning, match="tuning passes over Choice.*: its defect"):
        assert product(*refusing(start(), refused.__eq__)) == used


def test_a_stored_choice_that_is_now_miscompiled_gives_way_to_the_default(start):
    assert product(*start()) == FAVOURED
    with pytest.warns(UserWarning, match="tuning passes over Choice.*: its defect"):
        assert product(*refusing(start(), FAVOURED.__eq__)) == DEFAULT


def test_if_every_candidate_is_miscompiled_the_op_says_so(start):
    with pytest.raises(MiscompileError, match="its defect"):
        product(*refusing(start(), bool))


@pytest.mark.parametrize(("early_cost", "expected"), [(1, True), (2, False)])
def test_a_compiled_functions_launches_start_early_if_that_is_faster(start, early_cost, expected):
    device, runtime = start()
    runtime.can_start_early = True
    runtime.cost = lambda launch: early_cost if launch.early else 2
    x = gt.ones(4, device=device)
    assert gt.compile(lambda x: x.cumsum(0) * 2)(x).tolist() == [2, 4, 6, 8]
    assert runtime.launched[-1].early == expected
    assert (x * 2).tolist() == [2] * 4 and not runtime.launched[-1].early


def test_the_probe_for_starting_early_has_a_launch_that_needs_another():
    assert len(tuner._probe(KNOWN_GPUS["h100"]).launches) == 2


def test_blocks_are_stored_under_the_names_of_version_1():
    assert repr(AttentionConfig(128, 64, 8, 3)) == "Config(queries=128, keys=64, warps=8, stages=3)"
    assert repr(Specialized(128, 256, 64, 4, 3, 1650, resident=1)) == (
        "Specialized(m=128, n=256, k=64, warps=4, stages=3, rate=1650, resident=1)"
    )
