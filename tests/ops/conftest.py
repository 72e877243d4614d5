import pytest


@pytest.fixture
def exhaustive(request, device):
    """Whether to try every case of an op on this device, and not a sample of them."""
    return device.type == "cpu" or request.config.getoption("--full")
