import pytest

from gputensor.backends.cpu.threads import thread_count


@pytest.fixture
def use_threads(monkeypatch):
    def use(count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        thread_count.cache_clear()

    yield use
    thread_count.cache_clear()


@pytest.fixture
def three_threads(use_threads):
    use_threads(3)
