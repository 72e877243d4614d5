"""Each allocation of a step fails in turn."""

import copy
import itertools
from contextlib import contextmanager

import pytest

import gputensor as gt
from tests.faults.training import Run


@contextmanager
def allocations_failing_from(number):
    backend, calls = gt.default_device()._backend, itertools.count()
    allocate = backend.allocate

    def allocate_or_fail(*arguments):
        if next(calls) >= number:
            raise MemoryError
        return allocate(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(backend), "allocate", allocate_or_fail)
        # Or a specialized op would make its small array itself.
        patch.setitem(vars(backend), "is_plain_array", lambda _: False)
        patch.setattr("gputensor.ops.bind._specialized", {})
        yield


def failures_of(work):
    """Yield after each failure, until `work` gets through."""
    for number in itertools.count():
        with allocations_failing_from(number):
            try:
                work()
            except gt.OutOfMemoryError as error:
                assert "has no room" in str(error)
            else:
                break
        yield number
    assert number > 0


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_that_finds_no_room_changes_nothing(device, compiled):
    undisturbed, run = Run(compiled), Run(compiled)
    before, held = run.state(), gt.memory_stats().allocated_bytes
    for _ in failures_of(run.step):
        assert run.state() == before and gt.is_grad_enabled()
        assert compiled or gt.memory_stats().allocated_bytes <= held
    undisturbed.step()
    assert run.state() == undisturbed.state() != before


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop"])
def test_a_step_that_thaws_a_parameter_can_be_tried_again(device, optimizer, compiled):
    def trained(disturbed):
        a, b = gt.ones(2, requires_grad=True), gt.ones(2, dtype=gt.bf16)
        options = {"momentum": 0.5} if optimizer == "SGD" else {}
        opt = getattr(gt.optim, optimizer)([{"params": [a]}, {"params": [b]}], 0.1, **options)
        b.requires_grad_()

        def step():
            opt.step((a * b.cast(gt.f32)).sum().backward())

        step = gt.compile(step) if compiled else step
        for _ in failures_of(step) if disturbed else step() or ():
            assert a.tolist() == b.tolist() == [1, 1]
        step()
        return [x.tolist() for x in (a, b, *opt.state_dict().values())]

    assert trained(disturbed=True) == trained(disturbed=False)


def test_an_optimizer_steps_on_a_device_with_no_room_at_all(device):
    weights = [gt.ones(2, requires_grad=True) for _ in range(4)]
    optimizer = gt.optim.SGD([{"params": weights[:2]}, {"params": weights[2:]}], 0.25)
    grads = gt.stack(weights).sum().backward()
    with allocations_failing_from(0):
        optimizer.step(grads)
    assert gt.stack(weights).tolist() == [[0.75, 0.75]] * 4


def test_what_a_failed_call_leaves_behind_is_meta_and_never_garbage():
    kept, x = [], gt.ones(2)
    call = gt.compile(lambda: kept.append(x.exp().sum() + x))
    for _ in failures_of(call):
        assert kept.pop().is_meta


def test_gradients_that_are_half_added_are_refused():
    run, store, outcomes = Run(compiled=False), gt.GradStore(), set()
    run.loss().backward_into(store)
    once = [grad.tolist() for _, grad in store.items()]
    for _ in failures_of(lambda: run.loss().backward_into(store)):
        is_intact = [grad.tolist() for _, grad in store.items()] == once
        outcomes.add(is_intact)
        if not is_intact:
            step, average = run.optimizers[0].step, gt.distributed.average_gradients
            for use in (step, gt.compile(step), average, run.loss().backward_into):
                for same in (store, copy.copy(store), copy.deepcopy(store)):
                    with pytest.raises(gt.AutogradError, match="cut short"):
                        use(same)
            store.clear()
            run.loss().backward_into(store)
    assert outcomes == {True, False}


def test_a_gradient_rule_may_add_to_the_store_that_is_being_filled():
    store, (a, b, c) = gt.GradStore(), (gt.ones((), requires_grad=True) for _ in range(3))
    inner = b * 3

    def rule(grad):
        inner.backward_into(store)
        return grad

    hook = gt.custom_op(lambda x: (x.copy(), ()), rule)
    (hook(a) * c).backward_into(store)
    assert [store[x].item() for x in (a, b, c)] == [1, 3, 1]
