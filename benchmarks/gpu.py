"""Times our GPU paths in turns with the fastest plain PyTorch. A missed target is only printed.

python -m benchmarks.gpu [CASE ...]
"""

import argparse
import gc
import math
import os
import statistics
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import rows
from benchmarks.devices import DryRun, Gpu
from benchmarks.gpu_jobs import CASES
from benchmarks.processes import READY
from imr_fast import startup
from imr_fast.kernels import autotune

CLEARLY_SLOWER = 1.5  # than the fastest baseline: one that is, in its first round, gets no more
KERNELS_KEPT = 20


def prepare(name, device):
    """Compile the case and check its kernels. Return each such path's first time in milliseconds.

    Other processes share the machine meanwhile, so the timings of the check are thrown away.
    """
    case = CASES[name](device=device)
    compiled = {path: work for path, work in case.plain.items() if path == "compiled"}
    return {path: device.milliseconds(work) for path, work in (case.ours | compiled).items()}


def warm_up(case, device):
    """The paths that run, and a row for every path: its cold time, or its error."""
    paths, figures = {}, {}

    def enter(name, work, graph=False, **facts):
        def first_call():
            paths[name] = device.capture(work) if graph else work
            paths[name]()

        figures[name] = facts
        try:
            facts["cold_ms"] = device.milliseconds(first_call)
            if not facts["plain"]:
                facts["peak_gb"] = device.peak_bytes(work) / 1e9
        except RuntimeError as error:  # out of memory, a failed capture, a missing backend
            traceback.print_exc()
            facts["error"] = f"{type(error).__name__}: {error}"[:300]
            paths.pop(name, None)

    # Ours come first, so that no baseline's memory is in their peaks.
    for name, work in case.ours.items():
        enter(name, work, plain=False)
    for name, work in case.plain.items():
        facts = {"plain": True, "pieces": case.pieces.get(name, 1)}
        enter(name, work, **facts)
        enter(f"{name}, graph", work, graph=True, **facts)
    for name, work in case.rivals.items():
        enter(name, work, plain=True)
    return paths, figures


def race(case, device, rounds):
    """Each path's figures. Ours get their ratio to the fastest plain path's median."""
    paths, figures = warm_up(case, device)
    # The first round refills the allocator's cache, which each capture empties.
    for work in paths.values():
        device.milliseconds(work)
    times = {name: [device.milliseconds(work)] for name, work in paths.items()}
    rivals = [name for name in paths if figures[name]["plain"]]
    fastest = min((times[name][0] for name in rivals), default=0)
    beaten = [name for name in rivals if times[name][0] > CLEARLY_SLOWER * fastest]
    for _ in range(rounds - 1):
        for name, work in paths.items():
            if name not in beaten:
                times[name].append(device.milliseconds(work))
    for name, taken in times.items():
        figures[name] |= {
            "ms": statistics.median(taken),
            "spread_ms": [min(taken), max(taken)],
            "rounds": len(taken),
        }
    failed = [name for name in figures if figures[name]["plain"] and name not in paths]
    for name in case.ours.keys() & paths.keys() if rivals else ():
        best = min(rivals, key=lambda rival: figures[rival]["ms"])
        figures[name] |= {
            "ratio": figures[best]["ms"] / figures[name]["ms"],
            "versus": best,
            "failed_baselines": failed,
            "target": case.targets.get(name),
            "most_gb": case.most_gb,
            "most_ms": case.most_ms,
        }
    return figures


def line(path, row):
    def verdict(met):
        return "met" if met else "MISSED"

    if "error" in row:
        return f"  {path:<22}FAILED: {row['error']}"
    text = f"  {path:<22}{row['ms']:10.2f} ms ({row['spread_ms'][0]:.2f} to "
    text += f"{row['spread_ms'][1]:.2f}), cold {row['cold_ms'] / 1000:.1f} s"
    if "ratio" in row:
        text += f"; {row['ratio']:.2f}× {row['versus']}"
        if row["failed_baselines"]:
            text += " (NOT every baseline ran)"
        if row["target"]:
            text += f"; target {row['target']:.3g}×: {verdict(row['ratio'] >= row['target'])}"
        if row["most_ms"]:
            text += f"; target {row['most_ms']} ms: {verdict(row['ms'] <= row['most_ms'])}"
        if row["most_gb"]:
            text += f"; {row['peak_gb']:.1f} GB, at most {row['most_gb']}: "
            text += verdict(row["peak_gb"] <= row["most_gb"])
    return text


def wait_for_turn(name, device, cores):
    """Prepare the case on these cores, and wait until standard input ends. Return cold times."""
    every_core = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    cold = prepare(name, device)
    os.sched_setaffinity(0, every_core)
    gc.collect()
    torch.cuda.empty_cache()
    print(READY, flush=True)
    sys.stdin.read()
    return cold


def run_case(name, device, rounds, file, cores=None):
    """Time a case, and add its rows to `file`. Return whether every path ran.

    With `cores`, it is first compiled on those, beside other cases.
    """
    torch.manual_seed(0)
    torch.compiler.reset()
    cold = wait_for_turn(name, device, cores) if cores else {}
    autotune.forget_timings()
    case = CASES[name](device=device)
    figures = race(case, device, rounds)
    shared = {"precision": str(case.dtype).removeprefix("torch."), "updates": case.updates}
    print(f"{name}: {case.updates} updates in {shared['precision']}")
    for path, row in figures.items():
        if path in cold:
            row["cold_ms"] = cold[path]
        print(line(path, row), flush=True)
        if file:
            rows.append(file, name, path, **shared, **row)
    # Last, since the profiler slows all later launches, and some machines forbid it.
    if file and "ms" in figures["auto"]:
        kernels = device.time_by_kernel(case.ours["auto"])
        total = sum(milliseconds for *_, milliseconds in kernels)
        rows.append(file, name, "auto", kernels=kernels[:KERNELS_KEPT], kernels_ms=total)
    return not any("error" in row for row in figures.values())


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--results", type=Path, help="add a row for each path to this file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU")
    parser.add_argument("--prepare-on", type=int, nargs="+", help=argparse.SUPPRESS)  # gpu_check's
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case {unknown[0]!r}; there are {', '.join(CASES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --dry-run tries the script on the CPU")
    if not arguments.dry_run:
        # For our paths too: cuDNN keeps its first plan for a shape, whoever asked for it.
        torch.backends.cudnn.benchmark = True
    device = DryRun if arguments.dry_run else Gpu
    with (
        torch.compiler.set_stance("force_eager" if arguments.dry_run else "default"),
        torch._dynamo.config.patch(recompile_limit=64),  # past it, a baseline would run eagerly
        startup.job(examples=math.inf, depth=1),
    ):
        whole = [
            run_case(name, device(), arguments.rounds, arguments.results, arguments.prepare_on)
            for name in arguments.cases or CASES
        ]
    return int(not all(whole))


if __name__ == "__main__":
    sys.exit(main())
