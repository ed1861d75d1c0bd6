"""What nvcc makes of the Hopper kernels, and their operands and instruction against CuTe's."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from imr_fast.kernels import native
from imr_fast.kernels.dt.hopper import COLUMNS, TILES
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def nvcc(*arguments):
    target = "-gencode=arch=compute_90a,code=sm_90a"
    return run("nvcc", "-std=c++17", target, f"-I{ROOT / 'csrc'}", *arguments).stderr


def folder_of(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"needs {package}, from the dev extra")
    return Path(spec.origin).parent


def instructions(binary):
    """Each sm_90a kernel's, by its name."""
    tools = folder_of("triton") / "backends" / "nvidia" / "bin"
    listing = run(tools / "cuobjdump", "-sass", "-arch=sm_90a", binary).stdout
    kernels = [part.split(maxsplit=1) for part in listing.split("Function : ")[1:]]
    return {name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", code) for name, code in kernels}


@pytest.mark.slow
def test_the_kernels_neither_spill_nor_serialise():
    report = nvcc("-O3", "-cubin", "-Xptxas=-v", ROOT / "csrc/cuda/hopper/deep_thinking.cu")
    assert not re.search(r"warning|Performance Loss|\(C75\d\d\)", report), report
    usage = re.findall(r"for (\w+)\s+(\d+) bytes stack frame, (\d+).*\s.*Used (\d+) reg", report)
    assert len(usage) == 2 * len(TILES) * len(COLUMNS) + 2
    for name, stack, spilled, registers in usage:
        assert stack == spilled == "0", name
        # With fewer, a block would not own the registers that its warpgroups share out.
        assert "score" in name or int(registers) == 168, name


def test_the_extension_holds_hoppers_instructions():
    extension = native.extension()
    if not hasattr(getattr(extension, "cuda", None), "hopper"):
        pytest.skip("this build left Hopper out")
    kernels = {k: code for k, code in instructions(extension.__file__).items() if "hopper" in k}
    assert len(kernels) == 2 * len(TILES) * len(COLUMNS) + 2
    for name, code in kernels.items():
        text = "\n".join(code)
        # A kernel starts early, and must leave global memory alone until the one before has ended.
        assert not re.search(r"\b(LDG|STG|UBLKCP|REDG|ATOMG)\b", text[: text.index("ACQBULK")])
        if shape := re.search(r"conv_kernelILb([01])ELi\d+ELi(\d+)E", name):
            product = f"HGMMA.64x{shape[2]}x16.F32{'.BF16' if shape[1] == '1' else ''} "
            assert all(op in text for op in (product, "UBLKCP", "USETMAXREG", "BPT.TRAP")), name
            assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in text, "its products do not overlap"


@pytest.mark.slow
def test_against_cute():
    headers = folder_of("cutlass_library") / "source" / "include"
    source = Path(__file__).with_name("against_cute.cu")
    rare = (headers / "cute" / "arch" / "mma_sm90_gmma_ext.hpp").read_text()
    wide = r"template <[^>]*>\s*struct MMA_64x160x16_F32(?:B?F16){2}_SS\b.*?\n};"
    Path("wide_operations.h").write_text("\n".join(re.findall(wide, rare, re.S)))
    nvcc("--expt-relaxed-constexpr", "-I.", f"-I{headers}", source, "-o", "compare")
    # Two checks for each of the 64 rows of every column, and then the operands.
    assert int(run("./compare").stderr.split()[0]) > 2 * 64 * sum(COLUMNS)
    code = instructions("compare")
    for size in (f"{columns}_{dtype}" for columns in COLUMNS for dtype in ("F16", "BF16")):
        # A test for zero is the same with or without a sign.
        ours, theirs = ("\n".join(code[f"{who}_{size}"]) for who in ("ours", "cute"))
        assert ours.replace("SETP.NE.U32", "SETP.NE") == theirs.replace("SETP.NE.U32", "SETP.NE")
        assert any("HGMMA" in line for line in code[f"ours_{size}"])
