"""Compiles what real launches would, for a GPU that is not there. Prints a JSON line a kernel.

python -m tests.kernels.compile_triton CAPABILITY DTYPE SIZE [OPERATION[=VARIANT] ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from imr_fast.cli.doctor import PAPER_SIZES
from imr_fast.kernels import select, triton_utils
from imr_fast.kernels.check import Scratch
from imr_fast.kernels.registry import Case, Gpu
from tests.kernels.catalogue import choice_for

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
CAPABILITY, DTYPE, SIZE, *WANTED = sys.argv[1:]
# Wide attention and a narrow mixer meet variants that the paper's models do not.
MODELS = [
    *PAPER_SIZES.values(),
    ("eqr", (916, 512, 1, 8, 512, 1536, 1)),
    ("eqr", (97, 128, 1, 0, 512, 512, 0)),
]
seen = set()


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(CAPABILITY), 32)


def compile_only(kernel, programs, arguments, constants):
    compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
    if (label, compiled.hash) in seen:
        return
    seen.add((label, compiled.hash))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
        command = [TOOLS / "nvdisasm", "-c", "-ndf", file.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    tiles = constants.get("T")
    facts = {
        "variant": label,
        "kernel": kernel.__name__,
        "lines": tiles and tiles.lines.value,  # only kernels with a product have tiles
        "tma": tiles and tiles.tma.value,
        "instructions": sorted(set(re.findall(r"\b(HGMMA|HMMA|LDGSTS|UTMALDG)\b", code))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
    }
    print(json.dumps(facts), flush=True)


triton.runtime.driver.set_active(Driver())
triton_utils.start = compile_only
gpu, dtype = Gpu("absent", int(CAPABILITY)), getattr(torch, DTYPE)

done = set()
for family, numbers in MODELS:
    sizes = select.FAMILIES[family].sizes(*numbers)
    operations = select.FAMILIES[family].operations
    for operation in operations(sizes, gradient=False) + operations(sizes, gradient=True):
        case = Case(operation, sizes, SIZE, dtype, torch.device("cpu"), gpu)
        for variant in operation.variants:
            label = f"{operation.name}={variant.name}"
            wanted = not WANTED or {operation.name, label} & set(WANTED)
            if wanted and label not in done and variant.backend == "triton" and variant.takes(case):
                done.add(label)
                with torch.no_grad():
                    operation.trial(choice_for(case, variant.name), Scratch(case, dtype)).results()
