import numpy as np
import pytest

import gputensor as gt
from gputensor import ArgumentError
from gputensor.data import TokenWindows
from gputensor.data.loader import shuffled


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 16, 17, 1000])
def test_shuffled_is_a_permutation(count):
    assert sorted(shuffled(index, count, key=7) for index in range(count)) == list(range(count))


def test_the_key_changes_the_permutation():
    first, second = ([shuffled(index, 1000, key) for index in range(1000)] for key in (0, 1))
    assert abs(np.corrcoef([first, second, range(1000)]) - np.eye(3)).max() < 0.1


@pytest.mark.parametrize(("length", "context"), [(4, 1), (18, 8), (30, 8), (401, 8), (5003, 7)])
def test_training_reaches_every_token_but_those_held_out(length, context):
    batches = TokenWindows(np.arange(length), context, batch_size=length, seed=0)
    held_out = batches._held_out_windows(length)
    trained = np.concatenate([batches._training(step) for step in range(1, 9)])
    assert (np.diff(trained) == 1).all() and (np.diff(held_out) == 1).all()
    assert len(set(held_out.flat)) == held_out.size > 0
    assert not set(held_out.flat) & set(trained.flat)
    assert len(set(trained.flat)) >= 0.98 * batches.training_tokens
    assert batches.training_tokens + held_out.size > length - 16


def test_an_epoch_has_no_target_twice_and_the_next_has_other_windows():
    rows = TokenWindows(np.arange(20_000), context=8, batch_size=4600, seed=0)._training(1)
    assert len(set(rows[:2300, 1:].flat)) == 2300 * 8
    assert set(rows[2400:, 0] % 1250 % 8) != set(rows[:2300, 0] % 1250 % 8)


def test_validation_sees_every_part_of_the_corpus():
    starts = TokenWindows(np.arange(160_000), context=8, batch_size=1, seed=0)._held_out_windows(
        16
    )[:, 0]
    assert (starts // 10_000).tolist() == list(range(16))


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    tokens = np.arange(5000)
    used = TokenWindows(tokens, 8, 4, seed=1)
    in_order = [used._training(step) for step in range(1, 6)]
    assert (TokenWindows(tokens, 8, 4, seed=1)._training(5) == in_order[4]).all()
    assert (TokenWindows(tokens, 8, 4, seed=2)._training(5) != in_order[4]).any()
    assert (TokenWindows(tokens, 8, 20, seed=1)._training(1) == np.concatenate(in_order)).all()


def test_a_trillion_tokens_need_no_memory():
    tokens = np.broadcast_to(np.uint16(3), 10**12)
    assert TokenWindows(tokens, 1024, 8, seed=0)._training(10**6).sum() == 3 * 8 * 1025


def test_too_few_tokens_are_refused():
    with pytest.raises(ArgumentError, match="has 17 tokens, and context 8 needs 18"):
        TokenWindows(np.arange(17), context=8, batch_size=1, seed=0)


def test_a_script_gets_shifted_batches_of_its_files(tmp_path, device):
    (file := tmp_path / "a.txt").write_text("".join(map(chr, range(32, 127))) * 4)
    tokens = gt.data.tokenize_files([str(file)], lambda text: list(text.encode()), 128)
    assert bytes(tokens) == file.read_bytes()
    windows = TokenWindows(tokens, 4, 3, device=device)
    validation = list(windows.validation(batch_size=2))
    assert [len(ids) for ids, _ in validation] == [2, 1]
    for ids, targets in (windows.batch(1), *validation):
        assert ids.device == gt.Device(device) and ((targets - ids).numpy() % 95 == 1).all()
    for files in ([], str(file)):
        with pytest.raises(gt.KindError, match="needs a list of one or more files"):
            gt.data.tokenize_files(files, list, 128)
