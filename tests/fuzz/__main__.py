import sys
import traceback
from collections import Counter

import torch

import gputensor as gt
from tests.fuzz.programs import check_program

device, first, count = sys.argv[1], *map(int, sys.argv[2:])
torch.set_num_threads(1)
totals = Counter()
with gt.Device(device):
    for seed in range(first, first + count):
        try:
            totals += check_program(seed)
        except Exception:
            totals["failures"] += 1
            traceback.print_exc()
print(dict(totals))
sys.exit(bool(totals["failures"]))
