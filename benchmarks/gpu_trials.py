"""What gpu-check tries beside speed: 16 bits against float32, and training through NCCL."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import imr_fast
from benchmarks import rows

# A chaotic model and a settling one, each on data that it finds hard.
MODELS = {"sudoku-expert": "sudoku:minimal=1,seed=1,count=200", "dt-maze-small": "ood-mazes:19"}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def precision(device, results):
    """Evaluate at depth 1,024 in each dtype, and add a row of figures for each."""
    depth, limit = (1024, None) if device == "cuda" else (4, 2)
    for name, source in MODELS.items():
        exact = None
        for dtype in DTYPES:
            model = imr_fast.load(name, device=device, dtype=dtype)
            report = imr_fast.run_evaluation(model, source, depth=depth, limit=limit)
            solved = [row.mean_correct for row in report.rows]
            exact = exact or solved
            rows.append(
                results,
                f"precision of {name}",
                str(dtype).removeprefix("torch."),
                data=source,
                depth=depth,
                examples=report["examples"],
                backend=report["backend"],
                accuracy={readout: curve[-1] for readout, curve in report["accuracy"].items()},
                non_fixed_rate=report["non_fixed_rate"],
                rerun_in_float32=report["rerun_in_float32"],
                outcomes_changed=sum(a != b for a, b in zip(solved, exact, strict=True)),
            )
    return True


def _losses(device, folder):
    steps, batch = (40, 32) if device == "cuda" else (2, 2)
    imr_fast.run_training(
        preset="quickstart",
        steps=steps,
        batch=batch,
        log_every=steps // 2,
        train_examples=batch,
        validation_examples=2,
        evaluate=False,
        device=device,
        out=folder,
    )
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["task_loss"] for line in lines if "task_loss" in line]


def nccl(device, results):
    """Train alone and then in a process group of one. Return whether the losses agree."""
    backend = "nccl" if device == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as scratch:
        alone = _losses(device, Path(scratch, "alone"))
        dist.init_process_group(backend, f"file://{scratch}/store", rank=0, world_size=1)
        try:
            in_a_group = _losses(device, Path(scratch, "group"))
        finally:
            dist.destroy_process_group()
    # Atomic additions reorder a GPU's sums, so two runs agree only to about bf16's rounding.
    pairs = zip(alone, in_a_group, strict=True)
    agree = bool(alone) and all(math.isclose(a, b, rel_tol=2**-6) for a, b in pairs)
    rows.append(results, "process group", backend, alone=alone, in_a_group=in_a_group, agree=agree)
    return agree


TRIALS = {"precision": precision, "nccl": nccl}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("--results", type=Path, required=True, help="add the rows to this file")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU")
    arguments = parser.parse_args(words)
    device = "cpu" if arguments.dry_run else "cuda"
    return int(not TRIALS[arguments.trial](device, arguments.results))


if __name__ == "__main__":
    sys.exit(main())
