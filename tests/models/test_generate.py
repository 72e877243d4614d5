"""Cached decoding, batches, stopping and sampling."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.core.dispatch import observing
from gputensor.models import generation
from gputensor.models.attention import Cache, Context
from gputensor.models.generation import Sampler, kept_decodings
from gputensor.models.rotary import rotation
from tests.compile_check import check_compiles, collecting_launches
from tests.compiler.test_python_runs import python_runs as python_runs
from tests.models import tiny
from tests.models.tiny import IDS

RAGGED = [[3, 5, 60, 9, 1], [7], [41, 12, 8]]


@pytest.fixture
def model(saved, tmp_path, family):
    saved(family)
    return gt.models.load(tmp_path)


def uncached(reference, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(tiny.logits_of(reference, [ids])[0, -1].argmax()))
    return ids


def test_cached_decoding_equals_uncached(saved, tmp_path, family, device):
    reference, count = saved(family), 3 if device == "emulated" else 39
    out = gt.models.load(tmp_path).generate(gt.tensor(IDS), count)
    assert out.device == device
    assert out.tolist() == [uncached(reference, row, count) for row in IDS.tolist()]


def test_a_ragged_batch_equals_its_prompts_alone(saved, tmp_path, family, device):
    reference, count = saved(family), 2 if device == "emulated" else 20
    out = gt.models.load(tmp_path).generate(RAGGED, count)
    assert out == [uncached(reference, row, count) for row in RAGGED]


def test_one_row_no_new_tokens_and_the_stream(model):
    prompt = gt.tensor(IDS[0], dtype=gt.i32)
    whole = model.generate(prompt, 6)
    assert (whole.shape, whole.dtype) == ((15,), gt.i64)
    for form in (prompt, prompt[None], prompt.tolist()):
        assert list(model.stream(form, 6)) == whole.tolist()[9:]
    assert model.generate(prompt, 0).tolist() == prompt.tolist()
    assert model.generate(RAGGED, 0) == RAGGED


def test_every_decoding_step_is_the_same_work(model):
    def work_of_a_step():
        work = []

        def note(primitive, inputs, outputs, scalars):
            work.append((primitive, [t.layout for t in (*inputs, *outputs)], list(scalars)))

        with observing(note):
            next(stream)
        return work

    stream = model.stream([1, 2, 3], 9, 0.8, top_k=9, top_p=0.9)
    prefill, first, *later = (work_of_a_step() for _ in range(9))
    assert first and all(step == first for step in later)
    shapes = {layout.shape for _, layouts, _ in prefill for layout in layouts}
    assert {np.prod(s[:-1]) for s in shapes if s[-1:] == (tiny.VOCABULARY,)} <= {1, 32}


def test_rope_angles_and_cache_writes_compile():
    keys = [gt.zeros((2, 3, 1, 64), dtype=dtype) for dtype in (gt.f32, gt.bf16)]
    cache = Cache(16, [0, 2], gt.Device("cpu"))
    with collecting_launches("h100") as launches:
        rotation(cache._begin(1), 64, 1e4, tiny.LLAMA3_ROPE, gt.bf16, Context())
        for layer, key in enumerate(keys):
            cache._extend(layer, key, key)
        cache._end()
    assert all(found.spill_bytes == 0 for _, found in check_compiles(launches, "h100"))


def test_rows_stop_at_their_own_stop_ids(saved, tmp_path):
    reference = saved("llama-untied-biased")
    model = gt.models.load(tmp_path)
    free = model.generate(IDS.tolist(), 12)
    stops = [free[0][10], free[1][14]]
    ends = [next(i + 1 for i in range(9, 21) if row[i] in stops) for row in free]
    assert ends[0] != ends[1]
    stopped = [row[:end] for row, end in zip(free, ends)]
    assert model.generate(IDS.tolist(), 12, stop_ids=stops) == stopped
    assert list(model.stream(IDS[0].tolist(), 12, stop_ids=stops)) == stopped[0][9:]
    filled = [row + row[-1:] * (max(ends) - len(row)) for row in stopped]
    assert model.generate(gt.tensor(IDS), 12, stop_ids=set(stops)).tolist() == filled

    tiny.edit_json(tmp_path / "generation_config.json", eos_token_id=stops)
    model = gt.models.load(tmp_path)
    assert model.generate(IDS.tolist(), 12) == stopped
    assert model.generate(IDS.tolist(), 12, stop_ids=()) == free
    theirs = reference.generate(torch.tensor(IDS[:1]), max_new_tokens=12, eos_token_id=stops)
    assert theirs.tolist() == stopped[:1]


def test_generation_records_nothing_drops_nothing_and_restores_modes(saved, tmp_path):
    saved("gpt2")
    model = gt.models.load(tmp_path)
    expected = list(model.stream([1, 2], 12))
    model.train().h[0].eval()
    modes, recording = [module.training for module in model.modules()], set()
    stream = model.stream([1, 2], 12)
    for id_ in expected:
        with observing(lambda p, inputs, *_: recording.update(t._node for t in inputs)):
            assert next(stream) == id_
        assert gt.is_grad_enabled()
        assert [module.training for module in model.modules()] == modes
    assert recording == {None}


def test_a_generator_repeats_a_sample(model):
    def sample(seed):
        return model.generate(RAGGED, 8, 1.5, top_k=1000, generator=gt.Generator(seed))

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-60}])
def test_extreme_sampling_is_greedy(model, options):
    assert model.generate(RAGGED, 4, **{"temperature": 1.0, **options}) == model.generate(RAGGED, 4)


PROBS = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, None, PROBS),
        (0.5, None, 1.0, PROBS**2),
        (2.0, 3, None, PROBS**0.5 * [0, 1, 0, 1, 1]),
        (1.0, None, 0.7, PROBS * [0, 1, 0, 1, 1]),
        (1.0, 3, 0.7, PROBS * [0, 1, 0, 1, 0]),  # top_p applies to what top_k leaves
        (0.5, None, 0.7, PROBS**2 * [0, 1, 0, 1, 0]),
    ],
)
def test_sampling_distributions(temperature, top_k, top_p, weights):
    draws, expected = 20000, weights / weights.sum()
    logits = gt.tensor(np.log(PROBS) + 3, dtype=gt.f32).broadcast_as((draws, 5))
    ids = Sampler(temperature, top_k, top_p, gt.Generator(0))(logits).numpy()
    shares = np.bincount(ids[:, 0], minlength=5) / draws
    assert np.all(np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws))


def test_a_seed_samples_the_same_on_every_device(kernel_device):
    def sample(device):
        logits = gt.tensor(np.tile(np.log(PROBS), (16, 1)), dtype=gt.bf16, device=device)
        return Sampler(0.9, 4, 0.8, gt.Generator(0))(logits).tolist()

    assert sample(kernel_device) == sample("cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_new_tokens": 47}, "2 tokens and 47 new ones exceed the model's 48"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop_ids": ["end"]}, "stop id"),
        ({"ids": [[1], []]}, "at least one token"),
        ({"ids": "text"}, "Int tensor"),
        ({"ids": [1, 2]}, r"\[ids\]"),
        ({"ids": [[67]]}, "67"),
    ],
)
def test_bad_arguments(arguments, message):
    model = gt.models.Llama(gt.models.LlamaConfig(**tiny.LLAMA))
    with pytest.raises(gt.Error, match=message):
        model.generate(**{"ids": [[1, 2]], "max_new_tokens": 2, **arguments})


def test_a_stream_checks_its_arguments_before_it_is_read(model):
    with pytest.raises(gt.ArgumentError, match="one prompt"):
        model.stream(gt.tensor(IDS), 2)
    with pytest.raises(gt.ShapeError, match="positions"):
        model.stream([1], 48)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_generating_and_training_in_two_threads_keep_their_own_modes(wrap):
    gt.manual_seed(0)
    model = gt.models.GPT2(gt.models.GPT2Config(**tiny.GPT2, embd_pdrop=0.9))
    loss, prompt, losses = wrap(lambda ids: model.loss(ids, ids)), [[3, 5, 60]], []

    def train():
        with gt.Device("cpu"):
            gt.manual_seed(1)
            losses.append(loss(gt.tensor(IDS)).item())
            model.train()

    def in_the_middle_of_a_step(*_):
        if len(losses) < 3:
            with ThreadPoolExecutor() as pool:
                pool.submit(train).result()

    def generated():
        return model.generate(prompt, 8, stop_ids=[], compiled=False)

    alone = generated()
    train()
    with observing(in_the_middle_of_a_step):
        for _ in range(2):
            del losses[1:]
            assert generated() == alone
    assert losses == [losses[0]] * 3 and model.training


def test_later_calls_reuse_the_step_and_follow_the_model(model, python_runs):
    def check(prompts, count=6):
        options = {"temperature": 0.7, "stop_ids": ()}
        gt.manual_seed(len(python_runs))
        expected = model.generate(prompts, count, compiled=False, **options)
        gt.manual_seed(len(python_runs))
        assert model.generate(prompts, count, **options) == expected

    nn.add_lora(model, rank=2)
    check(RAGGED)
    for parameter in model.parameters():  # as a step of training would
        parameter.detach().add_(0.1 * gt.randn(parameter.shape))
    for stored in kept_decodings[model].cache._layers[0]:
        stored.fill_(float("nan"))
    check([[9], [4, 4, 8, 1, 2, 30, 6], [5, 2]], 9)
    assert len(python_runs) == 2
    check([[1, 2]] * 3)
    with nn.disable_adapter(model):
        check(RAGGED)
    nn.merge_lora(model).to(gt.f64)
    check(RAGGED)


def test_streams_that_take_turns_have_their_own_caches(model, python_runs):
    prompts = [3, 5, 60], [41, 12]
    expected = [list(model.stream(prompt, 8, compiled=False)) for prompt in prompts]
    assert list(islice(model.stream(prompts[1], 8), 4)) == expected[1][:4]
    assert list(model.stream(prompts[0], 8)) == expected[0]
    assert len(python_runs) == 2  # a stream that is dropped leaves its step too
    assert list(zip(*(model.stream(prompt, 8) for prompt in prompts))) == list(zip(*expected))


def test_a_kept_step_holds_no_large_cache_and_no_discarded_weights(monkeypatch):
    def used():
        model = gt.models.Llama(gt.models.LlamaConfig(**tiny.LLAMA))
        model.generate(RAGGED, 5)
        return model, weakref.ref(model.norm.weight._storage)

    model, weight = used()
    assert model in kept_decodings
    model.to(gt.bf16)
    gc.collect()
    assert weight() is None
    model, weight = used()
    gt.nn.ModuleList([model]).half()
    gc.collect()
    assert weight() is None
    model, weight = used()
    del model
    gc.collect()
    assert weight() is None
    monkeypatch.setattr(generation, "_MOST_KEPT_BYTES", 2 * 2 * 3 * 48 * 16 * 4)  # the cache alone
    model, _ = used()
    assert model not in kept_decodings
