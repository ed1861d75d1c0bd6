"""Compiles what real launches would, for a GPU that is not there. Prints a JSON line a kernel.

python compile_triton.py CAPABILITY SHARED_MEMORY DTYPE:BATCH ...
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

import imr_fast
from imr_fast.kernels import backends
from imr_fast.kernels.noise import Noise
from imr_fast.kernels.triton import launch, running_sum, tiles

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
CAPABILITY, SHARED_MEMORY = map(int, sys.argv[1:3])
seen = set()


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def compile_only(kernel, programs, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
    if compiled.hash in seen:
        return
    seen.add(compiled.hash)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    facts = {
        "kernel": kernel.__name__,
        "case": case,
        "products": "PRECISION" in constants,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", compiled.asm["ptx"])),
        "pipelined": "cp.async" in compiled.asm["ptx"],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
    }
    print(json.dumps(facts), flush=True)


triton.runtime.driver.set_active(Driver())
launch.launch = compile_only
backends.obstacle = lambda *_: None

for case in sys.argv[3:]:
    name, batch = case.split(":")
    dtype = getattr(torch, name)
    # 16 examples stand for a large batch: the same sizes count as aligned.
    examples = 1 if batch == "1" else 16
    tiles.tier = lambda like, lines, scale=int(batch) // examples: tiles.tier_on_gpu(
        like.dtype, lines * scale, SHARED_MEMORY
    )
    running_sum.add_into(torch.zeros(16), torch.zeros(16, dtype=dtype))
    for preset, cells in (("sudoku", 81), ("maze", 900)):
        model = imr_fast.EqR(preset, low_updates=2, layers=2 if preset == "sudoku" else 1)
        x = torch.ones(examples, cells, dtype=torch.long)
        for noise in (0.0, 0.01) if dtype == torch.bfloat16 and examples > 1 else (0.01,):
            dynamics = model.compute_in(dtype).bind(x, Noise(noise), "triton")
            state = dynamics.start(None)
            dynamics.loop(state).advance(1)
        torch.nn.functional.linear = lambda h, w: h[..., :1] * w[:, 0]  # only the shape matters
        dynamics.substep(state, 0)[1].sum().backward()
