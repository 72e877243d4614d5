"""Runs a PyTorch model beside its import."""

import copy

import numpy as np
import torch
from torch import nn

import gputensor as gt
from gputensor.autograd.trees import leaves_in, map_leaves


class Of(nn.Module):
    """A model whose forward is `function(self, ...)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def ours(tree):
    return map_leaves(lambda x: gt.tensor(x.detach()) if torch.is_tensor(x) else x, tree)


def assert_close(got, expected, tolerance=1e-5):
    assert got.dtype == str(expected.dtype).removeprefix("torch.")
    assert got.shape == tuple(expected.shape)
    expected = expected.detach().double().numpy()
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(got.detach().double().numpy(), expected, 0, tolerance * scale)


def assert_same_call(imported, model, *args, tolerance=1e-5, **kwargs):
    """Results, gradients and buffers."""
    model.zero_grad()
    got = imported(*ours(args), **ours(kwargs))
    got = leaves_in(dict(got) if hasattr(got, "to_tuple") else got)
    expected = leaves_in(model(*copy.deepcopy(args), **kwargs))
    loss, our_loss = 0, 0
    for a, b in zip(got, expected, strict=True):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert_close(a, b, tolerance)
        if b.requires_grad:
            weights = torch.randn_like(b)
            loss, our_loss = (
                loss + (b * weights).sum(),
                our_loss + (a * ours(weights)).sum().float(),
            )
    if torch.is_tensor(loss):
        loss.backward()
        grads = our_loss.backward()
        for name, parameter in model.named_parameters():
            twin = imported.get_parameter(name)
            wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            got = grads[twin] if twin in grads else gt.zeros_like(twin)
            if max(wanted.abs().max(), got.abs().max().item()) > 1e-5:  # else only rounding noise
                assert_close(got, wanted, 10 * tolerance)
    for name, buffer in model.named_buffers():
        assert_close(imported.get_buffer(name), buffer, tolerance)


def check(model, *args, tolerance=1e-5, **kwargs):
    imported = gt.from_torch(model, args, kwargs)
    assert_same_call(imported, model, *args, tolerance=tolerance, **kwargs)
    return imported
