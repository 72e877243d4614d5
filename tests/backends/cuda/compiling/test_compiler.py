import sys
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from triton.backends.nvidia import compiler as nvidia

import gputensor as gt
from gputensor.backends.cuda.compiling import compiler, ptxas
from gputensor.backends.cuda.compiling.compiler import compile_launch, variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const
from gputensor.core.dtypes import f64
from gputensor.core.errors import DeviceError
from tests.backends.cuda.kernels import floor_launch, matmul_launch, scale_launch

H100 = KNOWN_GPUS["h100"]


def test_a_new_size_is_the_same_variant_and_the_same_cubin():
    assert variant_of(scale_launch(32)) == variant_of(scale_launch(4096, offset=4))
    assert compile_launch(scale_launch(32), H100) is compile_launch(scale_launch(4096), H100)


def test_whatever_changes_the_code_is_another_variant():
    base = scale_launch(32)
    launches = [
        base,
        scale_launch(33),
        scale_launch(2**32),
        scale_launch(32, offset=1),
        scale_launch(32, dtype=f64),
        replace(base, warps=8),
        replace(base, stages=2),
        *(replace(base, arguments=(*base.arguments[:4], Const(c))) for c in (0, 0.0, -0.0, False)),
    ]
    assert len(set(map(variant_of, launches))) == len(launches)


def test_a_kernel_over_the_shared_memory_is_refused():
    compile_launch(matmul_launch(), H100)
    with pytest.raises(DeviceError, match=r"matmul needs [\d,]+ bytes of shared memory, and h100"):
        compile_launch(matmul_launch(), H100._replace(shared_memory=48 * 1024))


def test_a_parameter_list_that_differs_is_refused(monkeypatch):
    assert compiler.packed_sizes(scale_launch(32).arguments) == [8, 8, 4, 4, 8, 8]
    monkeypatch.setattr(compiler, "HIDDEN_ADDRESSES", 1)
    with pytest.raises(DeviceError, match=r"parameters of \[8, 8, 4, 4, 8, 8\] bytes"):
        compile_launch(scale_launch(32), H100)


def test_denormals_are_kept_and_products_are_fused():
    ptx = compile_launch(floor_launch(), H100).ptx
    assert "cvt.rmi.f32.f32" in ptx
    assert ".ftz" not in ptx
    assert "fma.rn.f32" in ptx


def test_kernels_are_cached_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    arguments = variant_of(scale_launch(32)), 90, ptxas.choose_ptxas(90)
    first = compiler._through_disk_cache(*arguments)
    monkeypatch.delattr(nvidia.CUDABackend, "make_cubin")
    assert compiler._through_disk_cache(*arguments) == first


def test_a_cache_that_cannot_be_written_is_no_failure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", folder := str(tmp_path / "file" / "cache"))
    kernel = compiler._through_disk_cache(variant_of(scale_launch(32)), 90, ptxas.choose_ptxas(90))
    assert kernel.cubin.startswith(b"\x7fELF")
    assert triton.knobs.cache.dir == folder
    filling = gt.dry_run("h100", compile_kernels=True)
    with pytest.warns(UserWarning, match="will not be kept") as caught, filling:
        pass
    assert caught[0].filename == __file__


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_cubins_suit_the_driver_and_triton_is_left_as_it_was(gpu):
    gpu = KNOWN_GPUS[gpu]
    own = nvidia.get_ptxas(gpu.arch)
    old, new = (compile_launch(scale_launch(32), gpu, major) for major in (12, 13))
    assert old.ptxas.major == 12
    assert new.ptxas.path == own.path or (gpu.arch == 90 and not new.ptxas.miscompiles_wgmma)
    assert b"release 13" not in old.cubin
    assert (b"release 13" in new.cubin) == (new.ptxas.major == 13)
    assert nvidia.get_ptxas(gpu.arch) == own
    assert f"release {own.version}" in nvidia.get_ptxas_version(gpu.arch)


def test_where_no_assembler_suits_the_error_gives_the_fix():
    with pytest.raises(DeviceError, match="driver runs only CUDA 11; install one for CUDA 1"):
        ptxas.choose_ptxas(90, 11)
    with pytest.raises(DeviceError, match="cannot compile for sm_990; install a newer Triton"):
        ptxas.choose_ptxas(990, 13)


def test_compiling_ahead_keeps_what_works_and_leaves_failures_to_be_explained(monkeypatch):
    monkeypatch.setattr(compiler, "_compiled", {})
    good, bad = [scale_launch(32, block) for block in (64, 128)], scale_launch(32, 100)
    compiler.compile_ahead([bad, *good], H100)
    with pytest.raises(triton.CompilationError, match="power of 2"):
        compile_launch(bad, H100)
    monkeypatch.delattr(triton, "compile")
    assert len({compile_launch(launch, H100).cubin for launch in good}) == 2


@pytest.fixture
def install_ptxas(tmp_path, monkeypatch):
    """Puts Triton's ptxas, under another version number, where a wheel or a toolkit would."""
    for name in ("CUDA_HOME", "CUDA_PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.delenv(name, raising=False)
    own = ptxas.choose_ptxas(90, 12).path
    second = vars(type(triton.knobs.nvidia))["ptxas_blackwell"]  # Triton 3.9's is a fixed one
    monkeypatch.setattr(second, "default_path", own)
    monkeypatch.setattr(ptxas, "_DEFAULT_TOOLKIT", str(tmp_path / "default"))
    monkeypatch.setattr(ptxas, "assemblers", ptxas.assemblers.__wrapped__)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def install(folder, version):
        path = tmp_path / folder / "bin/ptxas"
        path.parent.mkdir(parents=True)
        path.write_text(f'#!/bin/sh\n[ $1 = --version ] && echo release {version} || {own} "$@"')
        path.chmod(0o755)
        triton.knobs.NvidiaTool.from_path.cache_clear()
        return ptxas.Ptxas(str(path), version)

    return install


@pytest.mark.parametrize("folder", ["nvidia/cu13", "home", "default", "."])
def test_a_fixed_assembler_is_taken_for_sm_90_if_the_driver_loads_its_code(install_ptxas, folder):
    own, for_sm_80 = ptxas.choose_ptxas(90, 13), ptxas.choose_ptxas(80, 13)
    fixed = install_ptxas(folder, "13.10")
    assert ptxas.choose_ptxas(90, 13) == ptxas.choose_ptxas(90) == fixed
    assert (ptxas.choose_ptxas(90, 12), ptxas.choose_ptxas(80, 13)) == (own, for_sm_80)


def test_an_unfixed_or_broken_assembler_does_not_displace_tritons(install_ptxas):
    own, older = ptxas.choose_ptxas(90, 13), install_ptxas("home", "13.2")
    Path(install_ptxas("default", "13.4").path).chmod(0o644)
    assert ptxas.assemblers(90, 13) == (own, older)


def test_the_users_choice_of_assembler_stands(install_ptxas, monkeypatch):
    install_ptxas("nvidia/cu13", "13.4")
    wanted = install_ptxas("elsewhere", "13.0")
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, wanted.path)
    assert ptxas.choose_ptxas(90, 13) == wanted
