import pytest

import gputensor as gt
from gputensor.ops import tensor_lists


@pytest.fixture(scope="session", autouse=True)
def joined():
    gt.distributed.init()
    assert gt.distributed.world_size > 1


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(tensor_lists, "BUCKET_ELEMENTS", 256)
