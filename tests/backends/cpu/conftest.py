import pytest
from threadpoolctl import threadpool_limits

from gputensor.backends.cpu.threads import thread_count


@pytest.fixture
def use_threads(monkeypatch):
    def use(count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        thread_count.cache_clear()
        threadpool_limits(count, "blas")

    with threadpool_limits(user_api="blas"):
        yield use
    thread_count.cache_clear()


@pytest.fixture
def three_threads(use_threads):
    use_threads(3)
