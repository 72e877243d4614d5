import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import gputensor as gt
from gputensor.core.dispatch import observing


def leaf(values, dtype=gt.f32):
    return gt.tensor(values, dtype=dtype, requires_grad=True)


def test_the_seed_is_ones_or_what_is_given(device):
    x = leaf([1, 2])
    assert (x * x).backward()[x].tolist() == [2, 4]
    assert (x * x).backward(gt.tensor([10.0, 0.0]))[x].tolist() == [20, 0]
    assert x.backward()[x].tolist() == [1, 1]
    with pytest.raises(gt.ShapeError):
        x.backward(gt.ones(1))


def test_the_store_holds_the_leaves_that_were_reached():
    x, unused, constant = leaf([1]), leaf([2]), gt.ones(1)
    inner = x * constant
    grads = inner.exp().backward()
    assert len(grads) == 1 and x in grads and [t.id for t, _ in grads.items()] == [x.id]
    for tensor, cause in ((unused, "not depend"), (constant, "not require"), (inner, "leaves")):
        assert grads.get(tensor) is None
        with pytest.raises(KeyError, match=cause):
            grads[tensor]
    assert grads.remove(x) is not None and grads.remove(x) is None and not len(grads)


def test_no_gradient_shares_memory_with_another_or_with_the_seed(device):
    a, b, c, seed = leaf([1, 2]), leaf([3, 4]), leaf([[5, 6]]), gt.ones(2)
    grads = (a + b + c[0]).backward(seed)
    grads.insert(other := leaf([0, 0]), grads[a])
    for tensor in (a, b, c, other):
        grads[tensor].add_scalar_(1)
    assert [g.to_vec() for _, g in grads.items()] == [[2, 2]] * 4 and seed.tolist() == [1, 1]
    assert a.sum().backward()[a].is_contiguous()


def test_micro_batches_add_up_in_f32(device):
    w, wide, narrow = leaf([1], gt.bf16), gt.GradStore(dtype=gt.f32), gt.GradStore()
    for store in (wide, narrow):
        for scale in (256, 1, 1):
            (w * scale).backward_into(store)
    assert (wide[w].dtype, wide[w].item()) == (gt.f32, 258)
    assert (narrow[w].dtype, narrow[w].item()) == (gt.bf16, 258)


@pytest.mark.parametrize("use", [lambda w: w * 1, lambda w: w[:1]], ids=["whole", "slice"])
def test_the_gradients_of_a_half_are_summed_before_they_are_rounded(use):
    w = leaf([1, 1], gt.bf16)
    assert gt.cat([use(w) for _ in range(1000)]).backward()[w].item(0) == 1000


def test_norm_and_clipping(device):
    a, b = leaf([0, 0], gt.f16), leaf([0])
    grads = (a.cast_float() * gt.tensor([300.0, 400.0])).backward_into(gt.GradStore())
    grads.insert(b, gt.tensor([1200.0]))
    norm = grads.clip_grad_norm(13.0)
    assert (norm.shape, norm.dtype, norm.item()) == ((), gt.f32, 1300)
    assert grads[a].tolist() == [3, 4] and grads[b].item() == pytest.approx(12)
    grads.clip_grad_norm(100.0)
    assert grads.global_norm().item() == pytest.approx(13)
    grads.clear()
    assert grads.global_norm().item() == 0


def test_backward_frees_what_was_saved_unless_it_is_retained():
    x = leaf([1])
    hidden = x + 1
    storage, loss = weakref.ref(hidden.storage()), hidden.sin()
    del hidden
    assert loss.backward(retain_graph=True)[x].item() == loss.backward()[x].item()
    assert storage() is None
    with pytest.raises(gt.AutogradError, match="retain_graph"):
        loss.backward()


def test_a_view_made_once_serves_many_backward_passes():
    w = leaf([[1, 2]])
    turned = w.T
    for _ in range(2):
        assert (turned * turned).backward()[w].tolist() == [[2, 4]]


def test_only_what_a_rule_needs_is_kept():
    x, scale = leaf([1]), gt.ones(1)
    hidden = x + 1
    storage, loss = weakref.ref(hidden.storage()), hidden * scale
    del hidden
    assert storage() is None and loss.backward()[x].item() == 1


def test_graphs_hold_no_cycles():
    gc.collect()
    gc.disable()
    try:
        before = gt.memory_stats().allocated_bytes
        x = leaf(np.ones((4, 4)))
        h = x.exp() * 2
        h[0] += x[1]
        h[[1]] = h[2].tanh()
        h += gt.checkpoint(lambda y: y.softmax(0), h * 1)
        grad = (h @ x).max().backward(create_graph=True)[x]
        del x, h, grad
        assert gt.memory_stats().allocated_bytes == before
    finally:
        gc.enable()


def test_a_refused_backward_frees_nothing_and_adds_nothing():
    x, w, store = leaf([1]), leaf([2]), gt.GradStore()
    spoiled = x.exp()
    good = w * w
    loss = spoiled + good
    spoiled.zero_()
    with pytest.raises(gt.AutogradError, match="exp needs its result"):
        loss.backward_into(store)
    assert not len(store) and good.backward()[w].item() == 4


def test_slicing_a_tensor_into_n_pieces_costs_no_more_than_its_size():
    x, written = leaf(np.ones((200, 50))), []
    loss = gt.stack(x.unbind(0))
    with observing(lambda primitive, inputs, outputs, scalars: written.append(outputs[0].numel())):
        grads = loss.backward()
    assert sum(written) <= 4 * x.numel() and grads[x].allclose(x)


def test_sorted_nodes_put_each_node_before_its_inputs():
    x, constant = leaf([1]), gt.ones(1)
    y = x.exp()
    z = (y * constant + y).sum()
    nodes = z.sorted_nodes()
    assert [node.name for node in nodes] == ["sum", "add", "mul", "exp", "leaf"]
    assert (nodes[0].id, nodes[0].shape, nodes[0].dtype, nodes[-1].id) == (z.id, (), gt.f32, x.id)
    assert nodes[1].inputs == (nodes[2], y.op) and nodes[2].inputs == (y.op,)
    assert x.op is None and x.is_leaf and not y.is_leaf and constant.sorted_nodes() == []


def test_grad_mode_nests_and_belongs_to_its_thread():
    x, seen = leaf([1]), []
    with gt.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        with gt.set_grad_enabled(True):
            seen.append((x * 2).requires_grad)
        seen.append((x * 2).requires_grad)
    assert seen == [True, True, False] and gt.is_grad_enabled()
    for decorator in (gt.no_grad(), gt.no_grad):
        assert not decorator(lambda: x * 2)().requires_grad
    gt.set_grad_enabled(False)
    assert not gt.is_grad_enabled()
    gt.set_grad_enabled(True)


def test_no_grad_on_a_generator_covers_its_body_and_not_its_caller():
    @gt.no_grad()
    def modes():
        sent = yield gt.is_grad_enabled()
        yield sent, gt.is_grad_enabled()

    running = modes()
    assert next(running) is False and gt.is_grad_enabled()
    assert running.send("x") == ("x", False) and list(running) == []


def test_writes_to_leaves_need_no_grad():
    w = leaf([1, 2])
    for write in (lambda: w.mul_scalar_(2), lambda: w[0].zero_(), lambda: w.__setitem__([0], 1.0)):
        with pytest.raises(gt.AutogradError, match="no_grad"):
            write()
    with gt.no_grad():
        w -= 1
    assert w.tolist() == [0, 1] and w.is_leaf and w.requires_grad


def test_writing_into_a_constant_is_recorded(device):
    x, out = leaf([1, 2]), gt.zeros((2, 2))
    out[0] = x * 2
    out[1][0] += x[1]
    assert out.backward()[x].tolist() == [2, 3]


def test_an_older_view_raises_after_a_recorded_write():
    x = leaf([1, 2])
    for base in (x * 1, gt.zeros(2)):
        older = base[:1]
        base[:1] += x[1]
        with pytest.raises(gt.AutogradError, match="take the view again"):
            older * 2
        with pytest.raises(gt.AutogradError, match="take the view again"):
            older.backward()
        assert older.tolist() == base[:1].tolist()


def test_a_view_from_no_grad_cannot_take_a_recorded_write():
    h = leaf([1, 2]) * 1
    with gt.no_grad():
        view = h[:1]
    with pytest.raises(gt.AutogradError, match="no_grad"):
        view.mul_scalar_(2)


def test_an_in_place_op_keeps_the_value_that_its_gradient_needs(device):
    x = leaf([3])
    h = x * 1
    h *= h
    assert h.backward()[x].item() == 6


def test_changing_indices_after_use_is_caught():
    x, rows = leaf([1, 2]), gt.tensor([0])
    picked = x[rows]
    rows += 1
    with pytest.raises(gt.AutogradError):
        picked.backward()


def test_requires_grad_is_set_on_leaves_only():
    x = gt.ones(4).reshape(2, 2)
    x.requires_grad = True
    assert (x * 3).backward()[x].to_vec() == [3] * 4
    with pytest.raises(gt.AutogradError, match="detach"):
        (x * 3).set_requires_grad(False)
    with pytest.raises(gt.AutogradError, match="requires_grad=True"):
        x.set_requires_grad(False).sum().backward()


def test_a_store_follows_its_tensors_through_copies_and_pickles():
    w = gt.tensor([1.0, 2.0]).requires_grad_(requires_grad=True)
    grads = (w * w).backward()
    for twin, store in (pickle.loads(pickle.dumps((w, grads))), copy.deepcopy((w, grads))):
        assert store[twin].tolist() == [2, 4] and w not in store
    snapshot = copy.deepcopy(grads)
    copy.copy(grads).clear()
    grads[w] *= 2
    assert (grads[w].tolist(), snapshot[w].tolist()) == ([4, 8], [2, 4])
