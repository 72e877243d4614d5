from collections import Counter

import pytest

from tests.fuzz.programs import check_program


@pytest.mark.parametrize("part", range(4))
def test_random_programs_agree_with_pytorch_and_when_compiled(device, part):
    count = 200 if device == "cpu" else 6
    totals = sum(map(check_program, range(part * count, (part + 1) * count)), Counter())
    assert totals["steps"] > 8 * count and totals["gradients"] >= count / 6
    assert totals["transformed"] >= count // 10
