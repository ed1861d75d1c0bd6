"""Builds imr_fast._native through ninja. It uses no torch header, so it serves every torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall"]
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"

# The processor picks among these at run time. The portable build is linked first, so that any
# inline function that the builds share is the one that every processor can run.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mfma"]

# As PyTorch's own build reads them. Longer names come first.
GENERATIONS = {
    "Kepler+Tesla": "3.7",
    "Maxwell+Tegra": "5.3",
    "Volta+Tegra": "7.2",
    "Ampere+Tegra": "8.7",
    "Blackwell+Tegra": "11.0",
    "Kepler": "3.5+PTX",
    "Maxwell": "5.2+PTX",
    "Pascal": "6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Rubin": "10.7+PTX",
}


def warn(message: str) -> None:
    print(f"imr_fast: warning: {message}", file=sys.stderr)


def output_of(command: list[str]) -> str:
    """Return what a program prints, or nothing if it fails or is not there."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def can_build(command: list[str], name: str, source: str) -> bool:
    """Tell a broken tool from a mistake in our own source, which must fail the install."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        output_of([*command, str(Path(folder, name)), "-o", str(Path(folder, "built"))])
        return Path(folder, "built").exists()


def compiler_works() -> bool:
    flags = shlex.split(f"{os.environ.get('CXXFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    command = [*COMPILER, *FLAGS, *flags, f"-I{sysconfig.get_path('include')}", "-shared"]
    source = "#include <Python.h>\n#include <optional>\nstd::optional<int> probe;\n"
    return can_build(command, "probe.cpp", source)


def openmp_flags() -> list[str]:
    probe = subprocess.run(
        [*COMPILER, "-fopenmp", "-x", "c++", "-", "-o", os.devnull],
        input=b"#include <omp.h>\nint main() { return omp_get_max_threads(); }",
        capture_output=True,
        check=False,
    )
    if probe.returncode:
        print("imr_fast: the compiler has no OpenMP, so the CPU kernels will use one thread")
        return ["-fopenmp-simd", "-Wno-unknown-pragmas"]
    return ["-fopenmp"]


def find_nvcc() -> str | None:
    if os.environ.get("IMR_FAST_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")
    if nvcc and not can_build([nvcc, "-std=c++17", "-c"], "probe.cu", "__global__ void f() {}\n"):
        warn(f"{nvcc} cannot compile anything, so the CUDA kernels are left out")
        return None
    return nvcc


def listed_architectures() -> list[tuple[str, bool]] | None:
    """Read TORCH_CUDA_ARCH_LIST as (architecture, whether with PTX). None leaves it to us."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed.lower() in ("native", "auto"):
        cards = output_of(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
        listed = ";".join(f"{card}+PTX" for card in re.findall(r"\d+\.\d", cards))
    if listed.lower() in ("", "all", "common"):
        return None
    for name, numbers in GENERATIONS.items():
        listed = listed.replace(name, numbers)
    words = [word for word in re.split(r"[;,\s]+", listed) if word]
    entries = [re.fullmatch(r"(?:sm_)?(\d+)\.?(\d[af]?)(\+PTX)*", word) for word in words]
    if not all(entries):
        raise SystemExit(f"imr_fast: cannot read TORCH_CUDA_ARCH_LIST={listed!r}")
    return [(entry[1] + entry[2], bool(entry[3])) for entry in entries if entry]


def cuda_targets(nvcc: str) -> list[str]:
    """Return -gencode flags for TORCH_CUDA_ARCH_LIST, or for each generation that nvcc knows."""
    known = [int(n) for n in re.findall(r"\d+", output_of([nvcc, "--list-gpu-arch"]))]
    majors = sorted({number // 10 * 10 for number in known if number >= 80})
    wanted = listed_architectures()
    if wanted is None:
        wanted = [(str(major), major == majors[-1]) for major in majors]
    targets = []
    for arch, ptx in wanted:
        number = int(arch.rstrip("af"))
        if number < 80:
            # Older PTX is there for the newer cards, and ours begin at sm_80.
            targets += [("80", "compute")] * ptx
        elif number in known:
            targets += [(arch, kind) for kind in ("sm", "compute")[: 1 + ptx]]
        elif majors:
            warn(f"this nvcc does not know sm_{arch}, which gets PTX of an older generation")
            targets.append((str(max([80, *(m for m in majors if m < number)])), "compute"))
    return [f"-gencode=arch=compute_{a},code={kind}_{a}" for a, kind in dict.fromkeys(targets)]


def builds_hopper(nvcc: str, targets: list[str]) -> bool:
    """Tell whether sm_90 is wanted, and nvcc knows that generation's own instructions."""
    if not any(target.endswith(("=sm_90", "=sm_90a")) for target in targets):
        return False
    probe = subprocess.run([nvcc, "--dryrun", HOPPER, "-c", "x.cu"], capture_output=True)
    return probe.returncode == 0


def cuda_libraries(nvcc: str) -> list[str]:
    """Ask nvcc where its libraries are, since it may be a wrapper script."""
    plan = subprocess.run(
        [nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True, check=True
    )
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan.stderr, re.MULTILINE))
    folders = [*shlex.split(settings.get("LIBRARIES", "")), f"-L{settings.get('TOP', '.')}/lib"]
    return [*folders, "-lcudart_static", "-lrt", "-ldl", "-lpthread"]


def write_ninja_file(path: Path) -> None:
    openmp = openmp_flags()
    compiler = [*COMPILER, *FLAGS, *openmp, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    objects = {"bindings.o": ("bindings.cpp", [*compiler, *includes])}
    for name, flags in INSTRUCTION_SETS.items():
        command = [*compiler, *KERNEL_FLAGS, *flags, f"-DIMR_ISA={name}"]
        objects[f"{name}.o"] = ("cpu/kernels.cpp", command)
    libraries = [*openmp, *shlex.split(os.environ.get("LDFLAGS", ""))]
    nvcc = find_nvcc()
    targets = cuda_targets(nvcc) if nvcc else []
    if nvcc and targets:
        command = [nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        objects["cuda.o"] = ("cuda/deep_thinking.cu", [*command, *targets])
        objects["bindings.o"][1].append("-DIMR_WITH_CUDA")
        if builds_hopper(nvcc, targets):
            objects["hopper.o"] = ("cuda/hopper/deep_thinking.cu", [*command, HOPPER])
            objects["bindings.o"][1].append("-DIMR_WITH_HOPPER")
        libraries += cuda_libraries(nvcc)
    else:
        print("imr_fast: building without CUDA (it needs nvcc, and sm_80 or newer)")
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    else:
        libraries += ["-Wl,--exclude-libs,ALL"]

    def quoted(words: list[str]) -> str:
        return ninja.escape(shlex.join(words))

    with path.open("w") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{quoted(COMPILER)} -shared $in -o $out {quoted(libraries)}")
        for target, (source, command) in objects.items():
            source_path = ninja.escape(str(SOURCES / source))
            writer.build(target, "compile", source_path, variables={"tool": quoted(command)})
        writer.build("native.so", "link", list(objects))


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        write_ninja_file(folder / "build.ninja")
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", folder], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "native.so", target)


if __name__ == "__main__":
    if compiler_works():
        setup(ext_modules=[Extension("imr_fast._native", [])], cmdclass={"build_ext": NinjaBuild})
    else:
        warn(
            f"{shlex.join(COMPILER)} cannot build a C++17 extension with Python.h, so the native "
            "backend is left out"
        )
        setup()
