"""Prints the peak bytes of one workload, in a process of its own. Linux only, on the CPU.

python -m benchmarks.peak_memory DEVICE eqr|dt|finetune plain|lean DEPTH
python -m benchmarks.peak_memory cpu evaluate EXAMPLES DEPTH
"""

import re
import sys
import tempfile
from pathlib import Path

import torch

import imr_fast
from benchmarks.plain import PlainDT, PlainEqR
from imr_fast.tasks.sources import export


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth(device, work):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def training_pass(device, kind, path, depth, small=False):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    # On a GPU a named backend keeps the check at first use out of the figure.
    backend = "auto" if device == "cpu" else "triton" if kind == "eqr" else "native"
    if kind == "eqr":
        model = imr_fast.EqR("sudoku", width=16 if small else 512).compute_in(dtype).to(device)
        x = torch.randint(1, 11, (16, 81), device=device)
        state = tuple(torch.randn(2, 16, 97, model.config.width, dtype=dtype, device=device))
        options = {"state": state, "depth": depth, "grad_steps": min(4, depth), "noise": 0.01}
        plain = PlainEqR(model, dtype)
    else:
        model = imr_fast.DeepThinking(16 if small else 128).compute_in(dtype).to(device)
        x = torch.rand(8, 3, 24, 24, device=device).round()
        options = {"depth": depth, "grad_steps": 0 if kind == "finetune" else depth}
        plain = PlainDT(model, dtype, channels_last=True)
    if path == "plain":
        return lambda: plain(x, **options).square().mean().backward()
    return lambda: model(x, backend=backend, **options).mean_logits.square().mean().backward()


def evaluation_peak(examples, depth):
    """The whole process's peak, for a report on mazes that are read from disk."""
    with tempfile.TemporaryDirectory() as folder:
        export(f"dt-mazes:count={examples}", Path(folder, "data"))
        model = imr_fast.DeepThinking(32)
        Path("/proc/self/clear_refs").write_text("5")
        imr_fast.run_evaluation(model, Path(folder, "data"), depth=depth, out=Path(folder, "out"))
    return resident("VmHWM")


if __name__ == "__main__":
    device, kind, path, depth = sys.argv[1:]
    torch.manual_seed(0)
    if kind == "evaluate":
        print(evaluation_peak(int(path), int(depth)))
    else:
        training_pass(device, kind, path, 2, small=True)()  # loads the libraries
        print(growth(device, training_pass(device, kind, path, int(depth))))
