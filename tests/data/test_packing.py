import json
from collections import Counter
from dataclasses import asdict
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import gputensor as gt
from gputensor.data import PackedBatches, Prepared, Summary, packing, prepare, windows
from gputensor.data.corpus import python_text
from gputensor.models.tokenizer import ByteTokenizer
from tests.data.chats import tokenizer_in, written

BYTES, CONTEXT = ByteTokenizer(), 64


def examples(folder, count, **options):
    lengths = np.sort(np.random.default_rng(0).integers(1, 40, count))
    records = [{"prompt": f"{n}:", "completion": "x" * size} for n, size in enumerate(lengths)]
    return prepare(written(folder / "a.jsonl", records), BYTES, CONTEXT, **options)


def visited(batches, data):
    """Which examples the rows hold. Each must be whole, with its own positions and targets."""
    found = []
    for batch in batches:
        for ids, targets, positions in zip(*(x.numpy() for x in batch)):
            for start, end in pairwise([*np.flatnonzero(positions == 0), CONTEXT]):
                assert positions[start:end].tolist() == list(range(end - start))
                if not ids[start]:
                    assert end == CONTEXT and (targets[start:] == -100).all()
                    continue
                found.append(int(BYTES.decode(ids[start:end]).partition(":")[0]))
                example = data[found[-1]]
                assert ids[start:end].tolist() == example.ids.tolist()
                assert targets[start:end].tolist() == [*example.labels[1:], -100]
    return found


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (5, 0), (20, 0), (700, 35)])
def test_an_epoch_visits_each_example_once(tmp_path, monkeypatch, count, held_out):
    monkeypatch.setattr(packing, "_POOL", 256)
    data = examples(tmp_path, count)
    loader = PackedBatches(data, 8)
    spared, steps = visited(loader.validation(3), data), loader.steps_per_epoch
    assert len(spared) == loader.held_out == held_out
    orders = []
    for epoch in range(2):
        batches = [loader.batch(epoch * steps + n + 1) for n in range(steps)]
        assert {x.shape for batch in batches for x in batch} == {(8, CONTEXT)}
        orders.append(visited(batches, data))
        assert sorted(orders[-1] + spared) == list(range(count))
        assert loader.fill == np.mean([ids.numpy() != 0 for ids, _, _ in batches])
    assert np.count_nonzero(loader.target_counts(1)) == min(count, 8)
    if count == 700:
        assert orders[0] != orders[1] and loader.fill > 0.95
    assert sorted(visited(data.evaluation(3), data)) == list(range(count))
    whole = data.batches(8, hold_out=False)
    assert sum(whole.target_counts(n + 1).sum() for n in range(whole.steps_per_epoch)) == (
        data.summary.targets
    )


def test_the_seed_and_the_step_decide_the_whole_batch_on_any_ranks(tmp_path, monkeypatch):
    data = examples(tmp_path, 200)
    whole = [x.numpy() for x in PackedBatches(data, 7, seed=1).batch(40)]
    assert not np.array_equal(whole[0], PackedBatches(data, 7, seed=2).batch(40)[0].numpy())
    spared = Counter(visited(PackedBatches(data, 7, seed=2).validation(), data))
    for rank in range(3):
        ranks = SimpleNamespace(rank=rank, size=3)
        monkeypatch.setattr(windows, "known_ranks", lambda ranks=ranks: ranks)
        loader = PackedBatches(data, 7, seed=1)
        assert [x.tolist() for x in loader.batch(40)] == [x[rank::3].tolist() for x in whole]
        assert loader.target_counts(40).tolist() == (whole[1] != -100).sum(1).tolist()
        spared.subtract(visited(loader.validation(), data))
    assert set(spared.values()) == {0}


def test_a_stored_file_opens_again_unless_it_has_changed(tmp_path):
    data = examples(tmp_path, 30, out=(file := tmp_path / "tokens.bin"))
    summary = Summary(**json.loads(json.dumps(asdict(data.summary))))
    again = Prepared(file, summary, CONTEXT).batches(4).batch(2)
    assert [x.tolist() for x in again] == [x.tolist() for x in data.batches(4).batch(2)]
    summary.check_same_text([tmp_path / "a.jsonl"])
    with pytest.raises(FileExistsError):
        examples(tmp_path, 31, out=file)
    with pytest.raises(gt.FormatError, match="cannot resume"):
        summary.check_same_text([tmp_path / "a.jsonl"])
    for contents in (bytes(file.stat().st_size), file.read_bytes()[:-8]):
        (other := tmp_path / "other.bin").write_bytes(contents)
        with pytest.raises(gt.FormatError, match=r"other\.bin is damaged"):
            Prepared(other, summary, CONTEXT)


def test_plain_text_is_one_stream_that_starts_as_a_prompt_does(tmp_path):
    text = next(python_text())[:9000]
    (file := tmp_path / "a.txt").write_text(text, "utf-8")
    tokenizer = tokenizer_in(tmp_path / "model")
    tokens = np.array([*tokenizer.encode(text), 1] * 2)
    data, expected = prepare([file, file], tokenizer, 16), gt.data.TokenWindows(tokens, 16, 4)
    assert [x.tolist() for x in data.batches(4).batch(3)] == [x.tolist() for x in expected.batch(3)]
    targets = np.concatenate([t.numpy().ravel() for _, t, _ in data.evaluation(5)])
    assert targets[targets != -100].tolist() == tokens[1:].tolist()
    assert data.summary.end_ids == [1] and tokens[0] == 0
    [(_, first)], _ = gt.data.preview(file, tokenizer, 16, 1)
    assert first.ids.tolist() == tokens[:16].tolist()


def test_windows_can_hold_nothing_out():
    loader = gt.data.TokenWindows(np.arange(1001), 10, 9, hold_out=False)
    assert loader.training_tokens == 1001 and not list(loader.validation())
    steps = range(1, int(loader.steps_per_epoch) + 1)
    assert len({id_ for n in steps for id_ in loader.batch(n)[0].numpy().ravel()}) == 990


def test_a_vast_batch_is_refused_at_once(tmp_path):
    for data in (examples(tmp_path, 3), prepare([], BYTES, CONTEXT)):
        for make in (data.batches, data.evaluation):
            with pytest.raises(gt.ArgumentError, match=r"1,000,000,000 rows .* is too large"):
                make(10**9)
