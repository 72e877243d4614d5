"""Discovery, on made-up machines: a folder for the system's files, and the stand-in libcuda."""

import ctypes
import subprocess
import sys
import tomllib
import warnings
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import triton

from gputensor.backends.cuda import driver, startup
from gputensor.core.device import Device
from gputensor.core.errors import DeviceError
from tests.fake_driver import CHECKOUT
from tests.fake_driver.errors import Status
from tests.fake_driver.libcuda import make_library
from tests.fake_driver.machine import Machine


class Computer:
    """It starts with no GPU and no driver, and with a supported CuPy and Triton."""

    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        monkeypatch.setattr(driver, "_ROOT", root)
        monkeypatch.setattr(driver, "_start_driver", driver._start_driver.__wrapped__)
        for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(ctypes, "CDLL", self.open_library)
        self.machine = None
        self.add_pci_device("0x8086", "0x030000")
        self.add_pci_device("0x10de", "0x040300")
        self.install_cupy()

    def open_library(self, name):
        if self.machine is None:
            raise OSError(f"{name}: cannot open shared object file")
        return make_library(self.machine)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self

    def add_pci_device(self, vendor="0x10de", kind="0x030200"):
        self.write(f"sys/bus/pci/devices/{vendor}{kind}/vendor", vendor + "\n")
        return self.write(f"sys/bus/pci/devices/{vendor}{kind}/class", kind + "\n")

    def add_kernel_module(self):
        return self.add_pci_device().write("proc/driver/nvidia/version")

    def add_gpus(self, *archs, driver="13.0", status=0, busy=()):
        self.machine = Machine(archs or [90], driver, 1 << 30)
        self.machine.init_status, self.machine.busy = status, set(busy)
        return self.add_kernel_module().write("dev/nvidia0")

    def install_cupy(self, version="14.2.0", cuda=12, site="site"):
        folder = f"{site}/cupy_cuda{cuda}x-{version}.dist-info"
        self.write(f"{folder}/METADATA", f"Name: cupy-cuda{cuda}x\nVersion: {version}\n")
        module = SimpleNamespace(
            __spec__=ModuleSpec("cupy", None, origin=str(self.root / site / "cupy/__init__.py")),
            __version__=version,
            cuda=SimpleNamespace(
                driver=SimpleNamespace(get_build_version=lambda: cuda * 1000 + 20)
            ),
        )
        self.patch.setitem(sys.modules, "cupy", module)
        return self

    def break_cupy(self):
        self.write("site/cupy/__init__.py", "raise ImportError('undefined symbol')")
        self.patch.delitem(sys.modules, "cupy")
        self.patch.syspath_prepend(self.root / "site")

    def hide(self, *modules):
        for module in modules:
            self.patch.setitem(sys.modules, module, None)

    def set(self, name, value):
        self.patch.setenv(name, value)


@pytest.fixture
def computer(tmp_path, monkeypatch):
    startup.find_gpu.cache_clear()
    yield Computer(tmp_path, monkeypatch)
    startup.find_gpu.cache_clear()


def found_and_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        startup.find_gpu()
        return startup.find_gpu(), [str(warning.message) for warning in caught]


SILENT = {
    "no GPU": lambda c: None,
    "a driver but no GPU": lambda c: setattr(c, "machine", Machine([], "13.0", 0)),
    "hidden by an empty list": lambda c: c.add_gpus().set("CUDA_VISIBLE_DEVICES", ""),
    "hidden by -1": lambda c: c.add_gpus().set("CUDA_VISIBLE_DEVICES", "-1"),
    "hidden, with no driver": lambda c: c.add_pci_device().set("CUDA_VISIBLE_DEVICES", ""),
}

# The way to break a machine, then what the message must match: the cause, then the fix.
BROKEN = [
    (lambda c: c.add_pci_device(), "no NVIDIA driver loaded; install driver 525"),
    (lambda c: c.add_kernel_module().write(".dockerenv"), "given no GPU; .*--gpus all"),
    (lambda c: c.add_kernel_module(), "library is missing .*libcuda.so.1.*install driver 525"),
    (lambda c: c.write("dev/nvidia3").write(".dockerenv"), "lacks .*NVIDIA_DRIVER_CAPABILITIES"),
    (lambda c: c.add_gpus(driver="11.4"), "runs only CUDA 11.4; install driver 525"),
    (lambda c: c.add_gpus(status=Status.SYSTEM_DRIVER_MISMATCH), "DRIVER_MISMATCH.*reboot"),
    (lambda c: c.add_gpus(status=Status.NOT_INITIALIZED), "forked.*spawn"),
    (lambda c: c.add_gpus(status=Status.UNKNOWN), "CUDA_ERROR_UNKNOWN.*nvidia-smi"),
    (
        lambda c: c.add_gpus(status=Status.NO_DEVICE).set("CUDA_VISIBLE_DEVICES", "7"),
        "CUDA_VISIBLE_DEVICES='7' is wrong; `nvidia-smi -L`",
    ),
    (lambda c: c.add_gpus(70), "is sm_70, and the kernels need sm_75"),
    (lambda c: c.add_gpus(990), "cannot compile for sm_990; install a newer Triton"),
    (lambda c: c.add_gpus(busy=[0]), "DEVICE_UNAVAILABLE.*nvidia-smi"),
    (lambda c: c.add_gpus().hide("cupy"), 'CuPy is not installed; run `pip install "cupy-cuda12x'),
    (lambda c: c.add_gpus().hide("triton"), 'Triton is not installed; run `pip install "triton'),
    (lambda c: c.add_gpus().hide("cupy", "triton"), 'CuPy and Triton are .*"cupy.*" "triton'),
    (lambda c: c.add_gpus().break_cupy(), r"CuPy cannot be imported \(undefined symbol\); run"),
    (lambda c: c.add_gpus().install_cupy("13.6.0", site="old"), "CuPy 13.6.0 is not supported"),
    (lambda c: c.add_gpus().install_cupy(cuda=11, site="old"), "not built for CUDA 12 or 13"),
    (
        lambda c: c.add_gpus().install_cupy(cuda=13),
        "overwritten.*pip uninstall -y cupy-cuda12x cupy-cuda13x && pip install",
    ),
    (
        lambda c: c.add_gpus(driver="12.4").install_cupy(cuda=13, site="new"),
        'CUDA 12.4; install driver 580 .*uninstall -y cupy-cuda13x && pip install "cupy-cuda12x',
    ),
    (lambda c: c.add_gpus().patch.setattr(triton, "__version__", "3.5.1"), "3.5.1 is not supp"),
    (lambda c: c.add_gpus().patch.setattr(triton, "__version__", "3.10.0"), "3.10.0 is not supp"),
    (lambda c: c.add_gpus().set("TRITON_INTERPRET", "1"), "TRITON_INTERPRET .*unset it"),
]


@pytest.mark.parametrize("case", SILENT)
def test_without_a_gpu_there_is_no_warning_and_cuda_is_refused(computer, case):
    SILENT[case](computer)
    assert found_and_warnings() == (None, [])
    with pytest.raises(DeviceError, match=r"cuda:0 is not usable: .*(no NVIDIA|hides every) GPU"):
        startup.start_cuda(Device("cuda"))


@pytest.mark.parametrize(("damage", "message"), BROKEN, ids=[text[:30] for _, text in BROKEN])
def test_an_unusable_gpu_gives_one_warning_and_cuda_is_refused(computer, damage, message):
    damage(computer)
    with pytest.raises(DeviceError, match=f"cuda:0 is not usable: .*{message}") as refusal:
        startup.start_cuda(Device("cuda"))
    found, [warning] = found_and_warnings()
    assert found is None
    assert str(refusal.value).removeprefix("cuda:0 is not usable: ") in warning
    assert "pip install gputensor" not in warning


@pytest.mark.parametrize(
    ("archs", "busy", "first"), [([90, 80], [], 0), ([61, 75], [], 1), ([90, 90, 90], [0, 1], 2)]
)
def test_the_first_usable_gpu_is_found_without_a_warning(computer, archs, busy, first):
    computer.add_gpus(*archs, busy=busy)
    assert found_and_warnings() == (first, [])
    assert computer.machine.contexts == {first}


def test_the_emulated_device_says_how_to_get_triton(computer):
    computer.hide("triton")
    with pytest.raises(DeviceError, match=r'emulated is not usable: .*pip install "triton>=3\.6'):
        startup.start_emulated(Device("emulated"))


def test_the_checked_versions_are_those_of_the_extras():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    listed = [f'"{each}"' for each in project["optional-dependencies"]["cuda12"]]
    assert listed == [str(startup.CUPY), str(startup.TRITON)]


def test_without_a_gpu_neither_cupy_nor_triton_is_imported(tmp_path):
    code = f"""if True:
        import ctypes, pathlib, sys
        from gputensor.backends.cuda import driver, startup
        driver._ROOT = pathlib.Path({str(tmp_path)!r})
        ctypes.CDLL = lambda name: open(driver._ROOT / name)
        print(startup.find_gpu(), {{"cupy", "triton"}} & set(sys.modules))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=CHECKOUT)
    assert (result.stdout, result.stderr) == (b"None set()\n", b"")
