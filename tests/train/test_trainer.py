import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.train import Stopped, Trainer, TrainingError
from tests import fake_driver
from tests.cli.commands import CHECKOUT, TINY, contents, read_log, refusal, succeed
from tests.distributed import jobs
from tests.train import script
from tests.train.script import STEPS, Loader, classifier, loss_fn, train


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(loss=loss_fn, **options):
    model = classifier()
    return Trainer(model, loss, gt.optim.SGD(model.parameters(), lr=0.1), **options)


@pytest.mark.parametrize(("accumulate", "compiled"), [(1, False), (3, True)])
def test_a_run_matches_a_loop_in_pytorch(accumulate, compiled):
    model = classifier()
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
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
    for step, line in enumerate(log, 1):
        loss = their_loss(*(x.numpy() for x in Loader().batch(step).values()))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        optimizer.step()
        schedule.step()
        expected = {"step": step, "loss": loss.item()}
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
        return log, [x.tolist() for x in model.state_dict().values()], contents(out)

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
    assert trainer.fit(Loader().batch, 30, out="run", resume=True) == adam().fit(Loader(), 30)


def test_two_ranks_train_what_one_process_does():
    status, out, err = jobs.run(2, script.__file__)
    assert status == 0, out + err
    assert contents("cut") == contents("whole")
    for folder in ("whole", "sharded"):
        log = read_log(f"{folder}/training-state/log.jsonl")
        assert log == [pytest.approx(line, abs=1e-5) for line in train()]


def test_validation_is_in_eval_mode_and_leaves_each_layers_mode():
    model = classifier(nn.Dropout(0.5), nn.BatchNorm1d(8)).eval()
    expected = loss_fn(model, batch := Loader().batch(1)).item()
    trainer = Trainer(model, loss_fn, gt.optim.SGD(model.parameters(), lr=0.1))
    model[2].eval()
    assert trainer.evaluate([batch]) == pytest.approx(expected)
    assert (model[1].training, model[2].training) == (True, False)


def test_a_run_in_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result() == train()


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
    with pytest.raises(TrainingError, match="not a script's"):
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
        (Loader(), {"resume": True}, "resume needs `out`"),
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
    assert read_log("log") == [pytest.approx(line, abs=2e-3) for line in train()]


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
