"""An imported model is an ordinary module."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gputensor as gt
from gputensor.torch_import import aten, inputs
from tests.torch_import.comparing import Of, assert_close, assert_same_call, check, ours

STORED = Path(__file__).parents[1] / "released_files" / "imported-1.pickle"


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.0), nn.Linear(16, 3))


def tied():
    model = Of(
        lambda m, ids: m.head(m.inner(m.embedding(ids)).tanh() + torch.tensor([1.0, 2, 3, 4])),
        embedding=nn.Embedding(7, 4),
        inner=nn.Linear(4, 4),
        head=nn.Linear(4, 7, bias=False),
        unsaved=nn.Buffer(torch.ones(1), persistent=False),
    )
    model.head.weight = model.embedding.weight
    return model


def test_batch_norm_follows_the_mode_of_its_own_module(device):
    model = convolutional()
    imported = check(model, torch.randn(3, 2, 6, 6), tolerance=1e-4)
    for change in lambda m: m[1].eval(), lambda m: m.eval(), lambda m: m[1].train():
        change(model), change(imported)
        assert_same_call(imported, model, torch.randn(3, 2, 6, 6), tolerance=1e-4)


def test_dropout_follows_the_mode_even_when_compiled():
    imported = gt.from_torch(nn.Sequential(nn.Dropout(0.5)).eval(), (torch.ones(200),))
    fast, x = gt.compile(imported), gt.ones(200)
    assert all(fast(x).tolist() == x.tolist() for _ in range(3))
    imported[0].train()
    first, second = fast(x).tolist(), fast(x).tolist()
    assert set(first) == {0, 2} and first != second


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.inner(x) + 1 if m.training else m.inner(x),
        lambda m, x: m.inner.forward(x),
        lambda m, x: x * (m.gain if m.inner.training else m.average),
    ],
)
def test_mixed_modes_raise_where_an_op_has_no_one_mode(forward):
    weights = {"gain": nn.Parameter(torch.ones(2)), "average": nn.Buffer(torch.zeros(2))}
    imported = gt.from_torch(Of(forward, inner=nn.Dropout(), **weights), (torch.ones(2),))
    imported.inner.eval()
    with pytest.raises(gt.ExportError, match="inner is in eval mode"):
        imported(gt.ones(2))


def test_mixed_modes_raise_where_a_module_is_told_the_mode():
    inner = Of(lambda m, x, training: nn.functional.dropout(x, 0.5, training))
    imported = gt.from_torch(Of(lambda m, x: m.inner(x, m.training), inner=inner), (torch.ones(2),))
    imported.inner.eval()
    with pytest.raises(gt.ExportError, match="inner is in eval mode"):
        imported(gt.ones(2))


def test_a_shared_module_stays_shared():
    norm = nn.BatchNorm1d(2)
    imported = check(nn.Sequential(norm, nn.Linear(2, 2), norm), torch.randn(4, 2), tolerance=1e-3)
    assert imported[0] is imported[2]


def test_a_linear_layer_is_called_for_a_hook_or_a_new_bias():
    model = Of(
        lambda m, x: (m.unused(x), m.layer(x))[1],
        unused=nn.Linear(2, 2),
        layer=nn.Linear(2, 2, False),
    )
    imported, seen, x = gt.from_torch(model, (torch.ones(2),)), [], torch.randn(2)
    imported.unused.register_forward_hook(lambda module, args, out: seen.append(out))
    imported.layer.bias = gt.nn.Parameter(gt.ones(2))
    assert_close(imported(ours(x)), model(x) + 1)
    assert_close(*seen, model.unused(x))


def test_compiled_training_follows_pytorch_and_its_state_loads_back(tmp_path):
    model, ids = tied(), torch.randint(7, (2, 3))
    imported, untrained = check(model, ids), copy.deepcopy(model)
    assert list(imported.state_dict()) == list(model.state_dict())
    assert imported.head.weight is imported.embedding.weight
    theirs, optimizer = (
        x.optim.AdamW(m.parameters(), 0.05) for x, m in ((torch, model), (gt, imported))
    )

    @gt.compile
    def step(ids):
        loss = imported(ids).sqr().mean()
        optimizer.step(loss.backward())
        return loss

    for _ in range(5):
        theirs.zero_grad()
        (loss := model(ids).square().mean()).backward()
        theirs.step()
        assert_close(step(ours(ids)), loss, 1e-4)
    assert step.explain(ours(ids)).why_python is None
    untrained.load_state_dict({k: torch.from_dlpack(x) for k, x in imported.state_dict().items()})
    assert_close(imported(ours(ids)), untrained(ids))


def test_lora_and_hooks_on_linear_layers_take_effect():
    model, ids = tied(), torch.randint(7, (2, 3))
    imported = gt.from_torch(model, (ids,))
    fast = gt.compile(imported)
    for _ in range(3):
        fast(ours(ids))
    gt.nn.add_lora(imported, rank=2)
    gt.nn.init.normal_(imported.inner.lora_B.weight)
    grads = imported(ours(ids)).sum().backward()
    assert {name for name, p in imported.named_parameters() if p in grads} == {
        "inner.lora_A.weight",
        "inner.lora_B.weight",
    }
    update = imported.inner.lora_B.weight @ imported.inner.lora_A.weight
    model.inner.weight.data += torch.from_dlpack(update.detach())
    assert_close(fast(ours(ids)), model(ids))
    assert_close(gt.nn.merge_lora(imported)(ours(ids)), model(ids))
    imported.head.register_forward_hook(lambda module, args, out: out * 2)
    assert_close(fast(ours(ids)), model(ids) * 2)


def test_lora_is_not_skipped_where_the_model_reads_the_weight_itself():
    model = Of(lambda m, x: x @ m.layer.weight.T, layer=nn.Linear(2, 2))
    imported = gt.nn.add_lora(gt.from_torch(model, (torch.ones(2),)))
    with pytest.raises(gt.KindError, match=r"reads layer\.weight itself"):
        imported(gt.ones(2))


def test_changes_that_the_graph_cannot_follow_raise():
    ids = torch.randint(7, (2,))
    imported = gt.from_torch(tied(), (ids,))
    for change in (
        lambda: imported.embedding(ours(ids)),
        lambda: imported.embedding.register_forward_hook(print),
        lambda: setattr(imported.embedding, "padding_idx", 0),
        lambda: setattr(imported, "embedding", gt.nn.Embedding(7, 4)),
    ):
        with pytest.raises(gt.KindError, match="from_torch"):
            change()
    with pytest.raises(gt.DTypeError, match="cannot be cast"):
        imported.bfloat16()
    imported.inner = gt.nn.Linear(4, 1)
    with pytest.raises(gt.ShapeError, match="was exported with"):
        imported(ours(ids))
    imported.head.weight = gt.nn.Parameter(imported.head.weight.copy())
    with pytest.raises(gt.KindError, match="must stay tied"):
        imported(ours(ids))


def test_autocast_and_transforms():
    model, ids = tied(), torch.randint(7, (5, 3))
    imported = gt.from_torch(model, (ids[0],))
    assert_close(gt.vmap(imported)(ours(ids)), model(ids))
    with gt.autocast(gt.bf16), torch.autocast("cpu", torch.bfloat16):
        assert_close(imported(ours(ids[0])), model(ids[0]), 0.03)


def test_it_moves_to_another_device(kernel_device):
    model, ids = tied(), torch.randint(7, (3,))
    imported = gt.from_torch(model, (ids,), device="cpu")
    imported(ours(ids).cpu())
    assert_same_call(imported.to(kernel_device), model, ids)


def test_a_meta_model_is_counted_in_a_dry_run():
    pytest.importorskip("triton")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**15, 2**17, bias=False))
    outside = gt.from_torch(model, (torch.ones(8, 2**15),))
    assert outside[0].weight.is_meta
    for make in lambda: gt.from_torch(model, (torch.ones(8, 2**15),)), outside.cuda:
        with gt.dry_run("h100") as report:
            make()(gt.ones((8, 2**15)))
        assert report.flops == 2 * 8 * 2**32 and report.peak_bytes > 4 * 2**32


def test_a_copy_has_its_own_weights():
    model, x = convolutional().eval(), torch.randn(1, 2, 6, 6)
    imported = gt.from_torch(model, (x,))
    twin = copy.deepcopy(imported)
    gt.nn.init.zeros_(imported[0].weight)
    assert_same_call(twin, model, x, tolerance=1e-4)
    assert_same_call(pickle.loads(pickle.dumps(twin)), model, x, tolerance=1e-4)


def test_the_ops_that_pickles_name_are_all_there():
    """Add a new op to the list. One that is on it may never go."""
    listed = STORED.with_name("imported-ops.txt").read_text().split()
    assert sorted({*aten.TABLE, *inputs.FUNCTIONS}) == listed


def test_a_stored_pickle_runs_without_torch():
    """It holds an imported GPT-2 with varying sizes, some ids, and PyTorch's logits for them."""
    program = f"""
import pickle, sys
import gputensor as gt
gt.set_default_device("cpu")
model, ids, logits = pickle.loads(open({str(STORED)!r}, "rb").read())
print((model(ids).logits - logits).abs().max().item(), "torch" in sys.modules)
"""
    error, has_torch = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert np.float32(error) < 1e-5 and has_torch == "False"
