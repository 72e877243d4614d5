import itertools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gputensor as gt
from gputensor import nn
from gputensor.compiler.trace import Trace
from gputensor.train import Run, Stopped, Trainer, TrainingError
from tests import fake_driver
from tests.cli.commands import CHECKOUT, TINY, contents, read_log, refusal, repeatable, succeed
from tests.distributed import jobs
from tests.train import script
from tests.train.script import STEPS, Loader, classifier, loss_fn, train


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(loss=loss_fn, **options):
    model = classifier()
    return Trainer(model, loss, gt.optim.SGD(model.parameters(), lr=0.1), **options)


def close_to(log, tolerance=1e-5):
    return [pytest.approx(line, abs=tolerance) for line in repeatable(log)]


def in_pytorch(model):
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
    return theirs


def masked_log():
    """PyTorch's mean over each whole batch."""
    model = in_pytorch(classifier())
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.5), []

    def mean_loss(steps):
        logits = model(torch.tensor(script.TOKENS[steps])).reshape(-1, 2)
        targets = torch.tensor(script.TARGETS[steps]).flatten()
        return torch.nn.functional.cross_entropy(logits, targets)

    for step in range(1, 5):
        loss = norm = 0.0
        if step != 2:
            optimizer.zero_grad()
            (mean := mean_loss(step - 1)).backward()
            loss, norm = mean.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
            optimizer.step()
        log.append({"step": step, "loss": loss, "lr": 0.5, "grad_norm": norm})
    log[-1]["val_loss"] = mean_loss(slice(3)).item()
    return log


def scalars(folder):
    events = EventAccumulator(folder).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


@pytest.mark.parametrize(("accumulate", "compiled"), [(1, True), (2, True), (6, False)])
def test_a_summed_loss_becomes_the_mean_over_all_targets(device, accumulate, compiled):
    log = script.train_masked(accumulate=accumulate, compiled=compiled)
    assert repeatable(log) == close_to(masked_log())


@pytest.mark.parametrize("accumulate", [1, 6])
def test_a_part_with_few_targets_does_not_overflow_the_loss_scale(accumulate):
    scaler = gt.optim.LossScaler(2.0**16)
    log = script.train_masked(gt.f16, accumulate=accumulate, scaler=scaler)
    assert repeatable(log) == close_to(masked_log(), 3e-3) and scaler.scale.item() == 2.0**16


def test_an_overflow_in_one_part_skips_the_step_and_spoils_no_later_one():
    scaler = gt.optim.LossScaler(2.0**30, backoff_factor=2.0**-20)
    model = classifier().to(gt.f16)
    optimizer = gt.optim.SGD(model.parameters(), lr=0.1)
    trainer = Trainer(model, loss_fn, optimizer, scaler=scaler, accumulate=2, max_grad_norm=1.0)
    first, second, third = trainer.fit(lambda _: Loader().batch(1), 3)
    assert first["grad_norm"] is None and first["loss"] == second["loss"] > third["loss"]


def test_parts_and_batches_share_their_traces_and_never_wait(monkeypatch):
    traced = []

    def record(*arguments, original=Trace.record, **options):
        traced.append(None)
        return original(*arguments, **options)

    monkeypatch.setattr(Trace, "record", record)
    trainer = plain(script.summed_loss, normalize_by=script.is_target, accumulate=6)
    for waiting in ("download", "synchronize"):
        monkeypatch.setattr(type(gt.Device("cpu")._backend), waiting, None)
    for step in (1, 2, 3, 4):
        trainer.take_step(step, script.masked_batch)
    assert len(traced) == 6  # twice each: the first part, any later one, and the update


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_that_a_step_does_not_reach_is_left_alone(compiled):
    def loss(model, batch):
        return model["ab"[len(batch) % 2]](batch).sum()

    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    start = np.array([p.item() for p in model.parameters()])
    optimizer = gt.optim.SGD(model.parameters(), lr=1.0)
    trainer = Trainer(model, loss, optimizer, accumulate=2, compiled=compiled)
    for rows in (3, 4, 4, 4, 3):  # three rows reach both, one in each part
        trainer.take_step(1, lambda _, rows=rows: gt.ones((rows, 1)))
    moved = start - [p.item() for p in model.parameters()]
    assert moved == pytest.approx([2 * 4 / 3 + 3 * 2, 2 / 3], abs=1e-5)


def test_the_log_has_the_speed_and_the_memory_and_is_read_in_one_copy(monkeypatch):
    backend, copies = type(gt.Device("cpu")._backend), []
    download, ticks = backend.download, itertools.count(0, 2)
    monkeypatch.setattr(backend, "download", lambda *a: copies.append(None) or download(*a))
    monkeypatch.setattr("gputensor.train.trainer._READ_SECONDS", 1e9)
    clock = SimpleNamespace(perf_counter=ticks.__next__)
    monkeypatch.setattr("gputensor.train.reporting.time", clock)
    batch = Loader().batch(1)
    log = plain().fit(lambda _: batch, 3, tokens_per_example=7)
    assert len(copies) == 1 and log[0]["tokens_per_second"] == 3 * 10 * 7 / 2
    assert log[0]["peak_memory_bytes"] == gt.memory_stats().peak_bytes > 0
    assert plain().fit(Loader(), 4)[0]["examples_per_second"] == 35 / 2


@pytest.mark.parametrize("first_board", ["board", None])
def test_tensorboard_shows_each_step_once_after_a_crash(first_board, monkeypatch):
    def data(step):
        return Loader().batch(step + 0 // (6 - step))

    options = {"out": "run", "resume": True, "save_every": 3, "validation": Loader()}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("time.time", lambda: 1.5e9)  # so the resumed run's file is another
        plain().fit(data, 7, tensorboard=first_board, eval_every=1, **options)
    assert not first_board or len(scalars("board")["loss"]) == 5
    log = plain().fit(Loader().batch, 7, tensorboard="board", **options)
    found = scalars("board")
    assert found.keys() == log[0].keys() - {"step"}
    for name, points in found.items():
        assert points == [(line["step"], np.float32(line[name])) for line in log if name in line]


def test_a_tensorboard_that_cannot_be_written_is_named_before_any_step(monkeypatch):
    Path("file").touch()
    assert "file is none" in refusal("train", "--tensorboard", "file/board")
    assert "--out needs" in refusal("train", "--out", "a", "--tensorboard", "a/training-state")
    monkeypatch.setitem(sys.modules, "tensorboardX.event_file_writer", None)
    assert "pip install 'gputensor[tensorboard]'" in refusal("train", "--tensorboard", "board")
    assert list(contents(".")) == ["file"]


def test_a_run_keeps_a_scripts_own_facts_and_files():
    with Run("run") as run:
        run.facts, run.files = {"width": 8}, {"labels.txt": b"no yes"}
        (trainer := plain()).fit(Loader(), 2, out=run)
        with pytest.raises(TrainingError, match="give resume, log and tensorboard to the Run"):
            trainer.fit(Loader(), 2, out=run, log="log")
    with Run("run", resume=True) as run:
        assert (run.step, run.saved["width"]) == (2, 8)
        assert (run.checkpoint / "labels.txt").read_bytes() == b"no yes"
        run.restore("weights", model := classifier())
        assert model[0].weight.tolist() == trainer.model[0].weight.tolist()
    with pytest.raises(TrainingError, match="inside `with"):
        plain().fit(Loader(), 2, out=Run("other"))


@pytest.mark.parametrize("changes", [False, True])
def test_untrained_weights_are_written_again_only_if_they_change(changes):
    def fit(steps, out):
        gt.manual_seed(1)
        model = classifier(nn.Linear(8, 8), nn.BatchNorm1d(8))
        nn.add_lora(nn.quantize_nf4(model, ["1"]), ["1"], rank=2)
        optimizer = gt.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

        def data(step):
            if changes:
                with gt.no_grad():
                    model[-1].weight *= 0.9
            return Loader().batch(step)

        Trainer(model, loss_fn, optimizer, compiled=False).fit(data, steps, out=out, resume=True)
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    fit(1, "run")
    os.link(next(Path("run").rglob("frozen-*")), "first")
    fit(2, "run")
    assert next(Path("run").rglob("frozen-*")).samefile("first") != changes
    assert {"0.weight", "1.base_layer.codes"} < gt.load(next(Path("run").rglob("frozen-*"))).keys()
    assert fit(3, "run") == fit(3, "whole")


def test_the_bar_shows_the_speed_of_slow_steps(monkeypatch, capsys):
    clock = SimpleNamespace(perf_counter=itertools.count(0, 40).__next__)
    monkeypatch.setattr("gputensor.train.reporting.time", clock)
    plain(compiled=False).fit(Loader(), 1)
    assert "0.25 examples/s" in capsys.readouterr().err


@pytest.mark.parametrize(("names", "warned"), [(100, 1), (3, 0)])
def test_strings_that_make_each_step_trace_again_are_named(names, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain().fit(lambda step: Loader().batch(1) | {"file": [f"{step % names}.png"]}, 7)
    assert sum("such as '5.png'" in str(each.message) for each in caught) == warned


def test_parameters_listed_in_another_order_are_refused():
    plain().fit(Loader(), 1, out="run")
    model = classifier()
    trainer = Trainer(model, loss_fn, gt.optim.SGD(list(model.parameters())[::-1], lr=0.1))
    with pytest.raises(TrainingError, match="parameter_order"):
        trainer.fit(Loader(), 2, out="run", resume=True)


def test_counts_that_cannot_serve_are_refused():
    with pytest.raises(gt.KindError, match="normalize_by must give a tensor"):
        plain(script.summed_loss, normalize_by=len).fit(script.masked_batch, 1)
    trainer = plain(script.summed_loss, normalize_by=script.is_target)
    with pytest.raises(gt.ArgumentError, match="no examples with a target"):
        trainer.fit(script.masked_batch, 1, validation=[script.masked_batch(2)])


@pytest.mark.parametrize(("accumulate", "compiled"), [(1, False), (3, True)])
def test_a_run_matches_a_loop_in_pytorch(accumulate, compiled):
    theirs = in_pytorch(model := classifier())
    optimizer = gt.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    schedule = gt.optim.CosineSchedule(optimizer, STEPS)
    options = {"accumulate": accumulate, "compiled": compiled, "max_grad_norm": 0.3}
    trainer = Trainer(model, loss_fn, optimizer, schedule, **options)
    log = trainer.fit(Loader(), STEPS, validation=iter(Loader()), eval_every=4)

    def their_loss(x, y):
        return torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))

    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    assert len(log) == STEPS
    for step, line in enumerate(repeatable(log), 1):
        loss = their_loss(*(x.numpy() for x in Loader().batch(step).values()))
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3).item()
        lr = schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()
        expected = {"step": step, "loss": loss.item(), "lr": lr, "grad_norm": norm}
        if step in (4, 8, 9):
            labels = [example["y"] for example in script.EXAMPLES]
            expected["val_loss"] = their_loss(script.POINTS, labels).item()
        assert line == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dtype", [gt.f32, gt.f16])
@pytest.mark.parametrize("stop_at", [5, STEPS])
def test_a_stopped_run_resumes_to_the_same_bits(dtype, stop_at):
    def run(out, stop_at=None):
        model = classifier(nn.BatchNorm1d(8), nn.Dropout(0.3)).to(dtype)
        matrices, others = ([p for p in model.parameters() if p.rank == n] for n in (2, 1))
        optimizers = [gt.optim.Muon(matrices, lr=0.02), gt.optim.AdamW(others)]
        schedules = [gt.optim.CosineSchedule(each, STEPS) for each in optimizers]
        scaler = gt.optim.LossScaler(256, growth_interval=2) if dtype is gt.f16 else None
        trainer = Trainer(model, loss_fn, optimizers, schedules, scaler=scaler)
        options = {"out": out, "log": f"{out}/log", "resume": True, "validation": Loader()}
        log = trainer.fit(Loader(stop_at), STEPS, **options)
        return repeatable(log), [x.tolist() for x in model.state_dict().values()], contents(out)

    with pytest.raises(Stopped, match=f"SIGINT after step {stop_at}"):
        run("cut", stop_at)
    assert Path(f"cut/training-state/step-{stop_at}").is_dir()
    assert run("cut") == run("whole")


def test_a_trainer_that_failed_before_any_later_save_goes_back_to_its_start():
    def adam():
        model = classifier()
        return Trainer(model, loss_fn, gt.optim.AdamW(model.parameters()))

    trainer = adam()
    with pytest.raises(ZeroDivisionError):
        trainer.fit(lambda step: Loader().batch(step + 0 // (25 - step)), 30, out="run")
    log = trainer.fit(Loader().batch, 30, out="run", resume=True)
    assert repeatable(log) == repeatable(adam().fit(Loader(), 30))


def test_two_ranks_train_what_one_process_does():
    status, out, err = jobs.run(2, script.__file__)
    assert status == 0, out + err
    assert contents("cut") == contents("whole")
    for folder in ("whole", "sharded"):
        log = read_log(f"{folder}/training-state/log.jsonl")
        assert repeatable(log) == close_to(train())
    for folder in ("masked1", "masked2"):
        assert repeatable(read_log(f"{folder}/training-state/log.jsonl")) == close_to(masked_log())
    assert len(list(Path("board").iterdir())) == 1
    assert [step for step, _ in scalars("board")["loss"]] == list(range(1, STEPS + 1))


def test_validation_is_in_eval_mode_and_leaves_each_layers_mode():
    model = classifier(nn.Dropout(0.5), nn.BatchNorm1d(8)).eval()
    expected = loss_fn(model, batch := Loader().batch(1)).item()
    trainer = Trainer(model, loss_fn, gt.optim.SGD(model.parameters(), lr=0.1))
    model[2].eval()
    assert trainer.evaluate([batch]) == pytest.approx(expected)
    assert (model[1].training, model[2].training) == (True, False)


def test_a_run_in_another_thread():
    with ThreadPoolExecutor() as pool:
        assert repeatable(pool.submit(train).result()) == repeatable(train())


def test_another_run_is_refused_and_changes_nothing():
    plain().fit(Loader(), 3, out="run")
    before = contents("run")
    for trainer, loader, steps, resume, message in (
        (plain(), Loader(), 3, False, "already holds a run; add resume=True"),
        (plain(seed=1), Loader(), 3, True, "seed 1: the run began with 0"),
        (plain(), Loader(batch_size=5), 3, True, "'batch_size': 5.* began with"),
        (plain(), Loader(), 2, True, "the run has taken 3"),
    ):
        with pytest.raises(TrainingError, match=message):
            trainer.fit(loader, steps, out="run", resume=resume)
    assert "written by a script" in refusal("train", "--resume", "--out", "run")
    assert contents("run") == before

    [file] = Path().glob("run/*/step-3/weights-*")
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.raises(gt.FormatError, match="damaged"):
        plain().fit(Loader(), 3, out="run", resume=True)
    succeed("train", *TINY, "--steps", 1, "--out", "command")
    with pytest.raises(TrainingError, match="not this script's"):
        plain().fit(Loader(), 3, out="command", resume=True)


def test_a_diverged_run_keeps_its_last_checkpoint():
    def data(step):
        return Loader().batch(step) | ({"x": gt.full((10, 4), np.nan)} if step == 3 else {})

    with pytest.raises(TrainingError, match="loss is nan at step 3"):
        plain().fit(data, 5, out="run", save_every=2)
    assert [path.name for path in Path().glob("run/*/step-*")] == ["step-2"]


def test_mistakes_are_named_before_any_step():
    model, trainer = classifier(), plain(accumulate=2)
    with pytest.raises(TrainingError, match="parameters are all in the model"):
        Trainer(model[0], loss_fn, gt.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(gt.ShapeError, match="return the mean"):
        plain(lambda model, batch: model(batch["x"])).fit(Loader(), 1)
    for data, options, message in (
        (script.EXAMPLES, {}, "must be a gt.data.DataLoader"),
        (lambda _: np.ones(3), {}, "a batch needs a tensor"),
        (lambda _: (gt.ones(4), gt.ones(2)), {}, "each have the batch's 4 examples"),
        (Loader(), {"resume": True}, "resume=True needs `out`"),
        (Loader(), {"eval_every": 1}, "eval_every needs `validation`"),
        (Loader(), {"validation": []}, "there are no examples"),
    ):
        with pytest.raises(gt.Error, match=message):
            trainer.fit(data, 1, **options)
    assert trainer.model[0].weight.tolist() == model[0].weight.tolist()


def test_importing_gputensor_loads_neither_library_until_it_is_used():
    code = """
import sys, gputensor as gt
assert not {"tqdm", "mpi4py", "tokenizers", "gputensor.data"} & sys.modules.keys()
assert gt.train.Trainer and gt.data.DataLoader
"""
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True)


def test_real_cupy_takes_batches_from_the_reading_thread_while_it_replays_steps():
    code = """
import gputensor as gt
from tests.train.script import train
assert gt.default_device().type == "cuda"
train(log=LOG)
""".replace("LOG", repr(str(Path("log").resolve())))
    result = fake_driver.run("-c", code, cwd=CHECKOUT)
    assert result.returncode == 0, result.stderr
    assert repeatable(read_log("log")) == close_to(train(), 2e-3)


def test_a_model_that_was_put_in_eval_mode_trains_in_training_mode():
    trainer = plain()
    trainer.model.eval()
    trainer.fit(Loader(), 1)
    assert trainer.model.training


def test_another_rate_is_not_ignored_on_resuming():
    plain().fit(Loader(), 2, out="run")
    model = classifier()
    trainer = Trainer(model, loss_fn, gt.optim.SGD(model.parameters(), lr=1e-5))
    with pytest.raises(TrainingError, match=r"'lr': 1e-05.*began with.*'lr': 0.1"):
        trainer.fit(Loader(), 4, out="run", resume=True)


def test_optimizers_and_schedules_that_do_not_go_together_are_refused():
    model = classifier()
    own, other = (gt.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    with pytest.raises(TrainingError, match="listed twice"):
        Trainer(model, loss_fn, [own, own])
    with pytest.raises(TrainingError, match="a schedule belongs to"):
        Trainer(model, loss_fn, own, gt.optim.CosineSchedule(other, 4))


def test_a_shuffled_validation_set_gives_the_same_loss_each_time():
    trainer = plain(lambda model, batch: batch.mean())
    held_out = gt.data.DataLoader([float(n * n) for n in range(7)], 4, shuffle=True, drop_last=True)
    assert len({trainer.evaluate(held_out) for _ in range(4)}) == 1


def test_validation_gets_the_compiled_steps_memory_and_leaves_training_as_it_was(kernel_device):
    def held():
        return gt.memory_stats().allocated_bytes

    with gt.Device("cpu"):
        other, data = plain(compiled=False), Loader().batch(1)
        expected = [other.take_step(step, lambda _: data).item() for step in range(1, 6)]
    validating, batch = plain(), Loader().batch(1)
    for step, loss in enumerate(expected, 1):
        assert validating.take_step(step, lambda _: batch).item() == pytest.approx(loss, abs=1e-5)
        if step == 3:  # which has been replayed
            before, during = held(), []
            validating.evaluate(during.append(held()) or batch for _ in range(1))
            assert during[0] < before == held()
