import pytest

import gputensor as gt
from gputensor.ops import buckets


@pytest.fixture(scope="session", autouse=True)
def joined():
    gt.distributed.init()
    assert gt.distributed.world_size > 1


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 256)
