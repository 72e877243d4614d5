import copy
import pickle

import numpy as np
import pytest

import gputensor as gt
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, blocks_of, recompute
from tests.models import tiny
from tests.models.tiny import IDS


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_the_gradients_stay_the_same_with_dropout(family, compiled, lora):
    gt.manual_seed(0)
    model = GPT2(GPT2Config(**tiny.GPT2)) if family == "gpt2" else Llama(LlamaConfig(**tiny.LLAMA))
    if lora:
        gt.nn.add_lora(model, dropout=0.3)
    ids, trained = gt.tensor(IDS), [p for p in model.parameters() if p.requires_grad]

    def gradient():
        grads = model.loss(ids, ids, position_ids=gt.arange(9) % 4).backward()
        return gt.cat([grads[p].flatten() for p in trained], 0)

    step, results = gt.compile(gradient) if compiled else gradient, []
    for blocks in "none", 1, "all":
        recompute(model, blocks)
        gt.manual_seed(1)
        results.append(step().numpy())
    assert results[0].any()
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], rtol=0, atol=1e-6 if compiled else 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_recomputed_block_trades_memory_for_work(compiled):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    peaks, flops = [], []
    for blocks in 0, 2, 4:
        with gt.dry_run("rtx4090") as report:
            model = Llama(LlamaConfig(**sizes, vocab_size=512, num_hidden_layers=4), gt.bf16)
            ids = gt.zeros((8, 2048), dtype=gt.i64)

            def step(model, ids):
                return model.loss(ids, ids).backward().global_norm()

            (gt.compile(step) if compiled else step)(recompute(model, blocks), ids)
            peaks.append(report.peak_bytes)
            flops.append(report.flops)
    assert peaks[1] < 0.7 * peaks[0] and peaks[2] < 0.5 * peaks[0]
    assert flops[0] < flops[1] < flops[2] < 4 / 3 * flops[0]


@pytest.mark.filterwarnings("error")
def test_a_recomputed_model_copies_saves_and_generates(tmp_path):
    model, ids = Llama(LlamaConfig(**tiny.LLAMA)), gt.tensor(IDS)
    text, names = model.generate(ids, 3).tolist(), list(model.state_dict())
    recompute(model).save(tmp_path)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert (each.generate(ids, 3).tolist(), list(each.state_dict())) == (text, names)
        assert each.loss(ids, ids).backward()[each.layers[0].mlp.up_proj.weight].numpy().any()


def test_bad_counts_are_refused():
    model = Llama(LlamaConfig(**tiny.LLAMA))
    assert blocks_of(model) == list(model.layers)
    for blocks in 3, -1, "auto", 0.5:
        with pytest.raises(gt.Error, match="blocks"):
            recompute(model, blocks)
    with pytest.raises(gt.KindError, match="Linear has no blocks"):
        recompute(gt.nn.Linear(2, 2))
