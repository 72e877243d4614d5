import pytest

from gputensor.core.device import Device
from tests.fake_driver.machine import current


@pytest.fixture
def machine():
    current().queue.drain()
    yield current()
    current().queue.drain()
    assert not current().take_misuses()


@pytest.fixture
def first(machine):
    return Device("cuda:0")._backend.runtime


@pytest.fixture
def second(machine):
    return Device("cuda:1")._backend.runtime
