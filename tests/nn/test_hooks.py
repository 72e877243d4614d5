import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn


def doubled(module, args, output):
    return output * 2


def calls_of(library, tensor):
    """What a mix of hooks sees and gives."""

    class Scale(library.Module):
        def forward(self, x, by=1):
            return x * (1 / by)

    layer, seen = Scale(), []
    layer.register_forward_pre_hook(lambda m, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda m, args: (args[0] * 3,), prepend=True)
    layer.register_forward_pre_hook(lambda m, a, k: (a, {"by": k["by"] * 2}), with_kwargs=True)
    layer.register_forward_hook(lambda m, args, out: out + args[0])
    layer.register_forward_hook(lambda m, a, k, out: out * k["by"], with_kwargs=True, prepend=True)
    once = layer.register_forward_hook(lambda *_: seen.append("once") or once.remove())
    layer.register_forward_hook(lambda m, a, out: seen.append(out is None), always_call=True)
    x = tensor([1.0, 2.0])
    with layer.register_forward_hook(doubled):
        seen.append(layer(x, by=2).tolist())
    seen += [layer(x, by=2).tolist(), layer.forward(x).tolist()]
    with pytest.raises(ZeroDivisionError):
        layer(x, by=0)
    return seen


def test_hooks_run_as_in_pytorch():
    assert calls_of(nn, gt.tensor) == calls_of(torch.nn, torch.tensor)


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_function_follows_hooks_as_they_come_change_and_go(whole_step):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), gt.randn((3, 2))
    fast, factor = gt.compile((lambda x: model(x)) if whole_step else model), [2.0]

    def check():
        for _ in range(4):
            np.testing.assert_allclose(fast(x).numpy(), model(x).numpy(), atol=1e-6)
        assert fast.explain(x).why_python is None

    check()
    for module in (model[0], model, model[0]):
        after = module.register_forward_hook(lambda m, args, out: out * factor[0])
        check()
        factor[0] += 1
        check()
        with module.register_forward_pre_hook(lambda m, args: -args[0]):
            check()
        check()
        after.remove()
        check()


def test_the_side_effects_of_hooks_happen_in_every_compiled_call():
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
    fast, inputs = gt.compile(model), [gt.randn((3, 2)) for _ in range(4)]
    with gt.no_grad():
        for x in inputs:
            fast(x)
        with model[0].register_forward_hook(lambda m, args, out: seen.append(out)):
            for x in inputs:
                fast(x)
        fast(inputs[0])
        for x, out in zip(inputs, seen, strict=True):
            np.testing.assert_allclose(out.numpy(), model[0](x).numpy(), atol=1e-6)


def test_a_compiled_function_may_hook_a_layer_for_one_call():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    @gt.compile
    def features(x):
        seen = []
        with model[0].register_forward_hook(lambda m, args, out: seen.append(out)):
            model(x)
        return seen[0]

    for x in gt.randn((5, 2)):
        np.testing.assert_allclose(features(x).numpy(), model[0](x).numpy(), atol=1e-6)
    assert not model[0]._call_hooks.after


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_hooks_of_its_own(clone):
    layer = nn.Identity()
    layer.handle = layer.register_forward_hook(doubled)
    other = clone(layer)
    assert other(1) == 2
    other.handle.remove(), other.handle.remove()
    assert (other(1), layer(1)) == (1, 2)


def test_a_slice_has_no_hooks_and_a_handle_keeps_no_module():
    model = nn.Sequential(nn.Identity())
    handle, alive = model.register_forward_hook(doubled), weakref.ref(model)
    assert (model(1), model[:](1)) == (2, 1)
    del model
    assert alive() is None
    handle.remove()


@pytest.mark.parametrize("recomputed", ["all", "none"])
def test_a_blocks_hook_runs_once(recomputed):
    class Block(gt.models.TransformerBlock):
        def forward(self, x):
            return x * x

    block, seen, x = gt.models.recompute(Block(), recomputed), [], gt.ones(1, requires_grad=True)
    block.register_forward_hook(lambda m, args, out: seen.append(m) or out * 3)
    assert block(x).sum().backward()[x].item() == 6
    assert seen == [block]


def test_mistakes_are_named():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(gt.KindError, match="must be a function"):
        model.register_forward_hook(None)
    with model[0].register_forward_pre_hook(lambda m, args, kwargs: args, with_kwargs=True):
        with pytest.raises(gt.KindError, match=r"\(args, kwargs\)"):
            model(gt.ones(2))
        with pytest.raises(gt.KindError, match="would lose its hooks"):
            nn.add_lora(model)
    nn.add_lora(model)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_base_layers_hook_runs_under_its_adapter(quantized):
    model, x = nn.Sequential(nn.Linear(64, 3)), gt.randn((2, 5, 64))
    nn.add_lora(nn.quantize_nf4(model) if quantized else model)
    fast, plain = gt.compile(model), model(x).numpy()
    for _ in range(3):
        fast(x)
    with model[0].base_layer.register_forward_hook(doubled):
        np.testing.assert_allclose(fast(x).numpy(), 2 * plain, atol=1e-5)
    (model[0].base_layer if quantized else model[0]).register_forward_hook(doubled)
    with pytest.raises(gt.KindError, match="would lose its hooks"):
        nn.merge_lora(model)
