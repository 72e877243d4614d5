import pytest

from benchmarks import gpu_lora, lora_step
from benchmarks.results import table_row


@pytest.mark.parametrize(("nf4", "budget"), [(False, 23e9), (True, 11e9)])
def test_the_8b_step_stays_within_its_memory(nf4, budget):
    """Each block adds the same, so two shallow models tell the peak of all 32."""
    few, more = (lora_step.counted("rtx4090", nf4, layers) for layers in (3, 4))
    assert more.peak_bytes + 28 * (more.peak_bytes - few.peak_bytes) <= budget
    assert more.graph_replays == 1


def test_without_peft_our_step_is_still_timed(monkeypatch):
    monkeypatch.setattr(gpu_lora, "find_spec", lambda name: name != "peft")
    time, memory = gpu_lora.results("emulated")
    assert time.ours > 0 and memory.ours > 0 and time.met is None
    assert "| peft not installed |" in table_row(time)
