"""Builds imr_fast._native through ninja. It uses no torch header, so it serves every torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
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

GENERATIONS = {
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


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
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def cuda_targets(nvcc: str) -> list[str]:
    """-gencode flags for TORCH_CUDA_ARCH_LIST, or else for each generation that nvcc knows."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        for name, numbers in GENERATIONS.items():
            listed = listed.replace(name, numbers)
        entries = [
            re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", e) for e in re.split("[; ,]+", listed) if e
        ]
        if not all(entries):
            raise SystemExit(f"imr_fast: cannot read TORCH_CUDA_ARCH_LIST={listed!r}")
        wanted = [(m[1] + m[2] + m[3], bool(m[4])) for m in entries if m and int(m[1]) >= 8]
    else:
        known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
        majors = sorted({int(n) // 10 * 10 for n in re.findall(r"\d+", known) if int(n) >= 80})
        wanted = [(str(major), major == majors[-1]) for major in majors]
    return [
        f"-gencode=arch=compute_{arch},code={kind}_{arch}"
        for arch, ptx in wanted
        for kind in ("sm", "compute")[: 1 + ptx]
    ]


def builds_hopper(nvcc: str, targets: list[str]) -> bool:
    """Whether sm_90 is wanted, and nvcc knows that generation's own instructions."""
    if not any(target.endswith(("=sm_90", "=sm_90a")) for target in targets):
        return False
    probe = subprocess.run([nvcc, "--dryrun", HOPPER, "-c", "x.cu"], capture_output=True)
    return probe.returncode == 0


def cuda_libraries(nvcc: str) -> list[str]:
    """nvcc may be a wrapper script, so it is asked where its libraries are."""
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
    if (nvcc := find_nvcc()) and (targets := cuda_targets(nvcc)):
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


if shutil.which(COMPILER[0]):
    setup(ext_modules=[Extension("imr_fast._native", [])], cmdclass={"build_ext": NinjaBuild})
else:
    print(f"imr_fast: no C++ compiler ({COMPILER[0]}), so the native backend is left out")
    setup()
