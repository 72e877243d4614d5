"""Every op goes through `bind`, where a transform can see it and ask it for its rules."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dispatch import observing, watching_uploads
from gputensor.core.layout import spec_of
from gputensor.core.primitives import Softmax
from gputensor.core.tensor import TensorImpl
from gputensor.nn import functional as F
from gputensor.ops.bind import bind, intercepting
from gputensor.ops.matmul import Product
from gputensor.ops.op import InPlace, Op, as_tuple, tensors_in
from gputensor.ops.pointwise.elementwise import Pointwise
from tests.ops.cases import SMALL, Stored, all_cases, converted
from tests.ops.derivatives import can_run, differentiable, takes_tensors, traced
from tests.ops.table import OPS, by_name
from tests.ops.table.op import FLOATS

NAMED = by_name(filter(takes_tensors, OPS))


def cases_of(name):
    for op in NAMED[name]:
        cases = [case for case in all_cases(op, SMALL) if can_run(case)]
        yield from cases[:: max(len(cases) // 2, 1)][:2]


def arguments_of(case, operands):
    arguments = converted(operands, Stored.tensor)
    if case.op.in_place:
        arguments[0] = arguments[0].contiguous()
    return arguments


class Watcher:
    """Fails on a kernel outside `bind`, a tensor that no `bind` made, and a wrong `infer`."""

    def __init__(self, arguments):
        self.known = {x._id for x in tensors_in(arguments)}
        self.inside, self.tracks_tensors = False, True

    def __call__(self, op, *inputs):
        self.check_known(inputs)
        self.inside = True
        forms, out = op.infer(*inputs), bind(op, *inputs)
        self.inside = False
        results = op.targets(*inputs) if isinstance(op, InPlace) else as_tuple(out)
        if self.tracks_tensors or not op.defines("decompose"):  # a gradient may be left unsummed
            for x, form in zip(results, as_tuple(forms)):
                assert x is form is None or (x.shape, x.dtype) == (form.shape, form.dtype), op
        self.known |= {x._id for x in tensors_in(results)}
        return out

    def check_known(self, values):
        assert not self.tracks_tensors or {x._id for x in tensors_in(values)} <= self.known

    def on_kernel(self, primitive, *_):
        assert self.inside, f"{primitive} ran outside bind"

    def on_upload(self, tensor, _):
        self.known.add(tensor._id)


@pytest.mark.parametrize("name", NAMED)
def test_nothing_happens_outside_bind(name):
    for case in cases_of(name):
        arguments = arguments_of(case, case.operands())
        lists = [x for argument in arguments if isinstance(argument, list) for x in argument]
        watcher = Watcher(arguments + lists)
        with (
            case.named(),
            intercepting(watcher),
            observing(watcher.on_kernel),
            watching_uploads(watcher.on_upload),
        ):
            watcher.check_known(as_tuple(case.op.call(*arguments)))
            watcher.tracks_tensors = False  # backward makes tensors of what was saved
            if differentiable(case.op) and case.dtype in FLOATS:
                _ = traced(case.op, arguments)[1].backward()


def described(tensors):
    return [(x._layout, x.dtype, x.requires_grad, x.numpy().tobytes()) for x in tensors]


@pytest.mark.parametrize("name", NAMED)
def test_a_specialized_op_does_what_the_plain_one_does(name):
    def run(case, operands):
        gt.manual_seed(0)
        outputs = tensors_in(as_tuple(case.op.call(*arguments_of(case, operands))))
        if differentiable(case.op) and case.dtype in FLOATS:
            leaves, result = traced(case.op, arguments_of(case, operands))
            grads = result.backward()
            outputs += [result, *(grads[leaf] for leaf in leaves)]
        return described(outputs)

    for case in cases_of(name):
        operands = case.operands()
        with intercepting(bind):
            plain = run(case, operands)
        with case.named():
            assert [run(case, operands) for _ in range(2)] == [plain] * 2


def test_a_specialized_op_still_refuses():
    for _ in range(3):
        leaf = gt.ones((2, 2), requires_grad=True)
        x = leaf * 1.0
        row, square = x[0], x * x
        assert row.exp().requires_grad and (row + row).requires_grad
        x += leaf
        for op in (row.exp, row.flatten, lambda row=row: row + row):
            with pytest.raises(gt.AutogradError, match="out of date"):
                op()
        with pytest.raises(gt.AutogradError, match="written in place"):
            square.backward()
        with pytest.raises(gt.AutogradError, match="leaf"):
            leaf += leaf
        assert (gt.ones(2) + gt.ones(2)).tolist() == [2, 2]
        assert (gt.ones(2) + gt.phantom(2)).is_meta


def test_a_specialized_write_copies_a_source_that_it_would_disturb(device):
    for _ in range(3):
        x = gt.tensor([[1.0, 2.0], [3.0, 4.0]])
        x += x.T
        assert x.tolist() == [[2, 5], [5, 8]]


def block(x, weight, labels):
    images = F.max_pool2d(F.group_norm(F.conv2d(x, weight), 2), 2)
    heads = F.dropout(F.layer_norm(images, (2,)), 0.5)
    turned = F.rope(heads.rms_norm(gt.ones(2), 1e-5), gt.ones(1), gt.zeros(1))
    rows = F.scaled_dot_product_attention(turned, heads, heads, is_causal=True).reshape(2, 8)
    hidden = F.linear(F.swiglu(rows, rows), F.embedding(labels, rows), gt.ones(2))
    return F.cross_entropy(hidden, labels) + F.linear_cross_entropy(rows, rows, labels)


def test_fused_and_random_ops_go_through_bind():
    x, weight = gt.randn((2, 2, 5, 5)), gt.randn((2, 2, 2, 2)).requires_grad_()
    labels, watcher = gt.tensor([1, 0]), Watcher([])
    watcher.tracks_tensors = False
    with intercepting(watcher), observing(watcher.on_kernel):
        grads = block(x, weight, labels).backward()
        gt.optim.AdamW([weight]).step(grads)
    assert np.isfinite(weight.numpy()).all()


def test_interceptors_compose_and_can_ask_for_a_decomposition():
    seen = []

    def noting(op, *inputs):
        seen.append(op.name)
        return bind(op, *inputs)

    def decomposing(op, *inputs):
        return op.decompose(*inputs) if op.defines("decompose") else bind(op, *inputs)

    x = gt.tensor([[1.0, 2.0, 4.0]])
    with intercepting(noting), intercepting(decomposing):
        y = x.T.softmax(0)
    assert seen == ["transpose", "detach", "max", "sub", "exp", "sum", "div"]
    np.testing.assert_allclose(y.numpy(), torch.tensor(x.numpy().T).softmax(0), 1e-6)


def test_an_interceptor_can_change_an_ops_inputs():
    def autocast(op, *inputs):
        return bind(op, *([x.cast(gt.bf16) for x in inputs] if isinstance(op, Product) else inputs))

    a = gt.full((2, 2), 1 + 2.0**-10).requires_grad_()
    with intercepting(autocast):
        product = a @ a
    assert (product.dtype, product.tolist()) == (gt.bf16, [[2, 2], [2, 2]])
    assert product.sum().backward()[a].tolist() == [[4, 4], [4, 4]]


def test_an_interceptor_sees_the_ops_of_a_compiled_function():
    def negating(op, *inputs):
        return -bind(op, *inputs)

    square, a = gt.compile(lambda x: x @ x), gt.ones((1, 1))
    assert [square(a).item() for _ in range(3)] == [1, 1, 1]
    with intercepting(negating):
        negated = square(a)
    assert (negated.item(), square(a).item()) == (-1, 1)


def test_equal_settings_give_the_same_op():
    assert Product(False, True) is Product(False, True) is not Product(False, False)


def test_an_op_without_a_gradient_says_so():
    class Doubled(Op):
        name = "doubled"

        def infer(self, x: TensorImpl):
            return Pointwise(lambda x: x).infer(x)

        def forward(self, x):
            return x * 2.0

    with pytest.raises(gt.AutogradError, match="doubled has no gradient"):
        bind(Doubled(), gt.ones(1, requires_grad=True)).backward()


def test_a_cached_rule_cannot_come_to_depend_on_a_number():
    class Scaled(Op):
        name = "scaled"

        def infer(self, x, factor):
            assert factor != 0
            return spec_of(x.shape, x.dtype)

        def primitive(self, x, factor):
            return Softmax(log=False)

        def operands(self, out, x, factor):
            return (x,), (out,), ()

    with pytest.raises(TypeError, match="only pass a number on"):
        for _ in range(2):
            bind(Scaled(), gt.ones(2), 1.0)
