"""Times our GPU paths in turns with the fastest plain PyTorch. A missed target is only printed.

python -m benchmarks.gpu [CASE ...]
"""

import argparse
import statistics
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import rows
from benchmarks.devices import DryRun, Gpu
from benchmarks.gpu_jobs import CASES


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
            if not graph:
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
    _, *turns = [
        {name: device.milliseconds(work) for name, work in paths.items()} for _ in range(1 + rounds)
    ]
    for name in paths:
        times = [turn[name] for turn in turns]
        figures[name] |= {"ms": statistics.median(times), "spread_ms": [min(times), max(times)]}
    rivals = [name for name in paths if figures[name]["plain"]]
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


def run_case(name, device, rounds, file):
    """Whether every path ran."""
    torch.manual_seed(0)
    torch.compiler.reset()
    case = CASES[name](device=device)
    # Past its limit torch.compile would run eagerly, and so slow a baseline.
    with torch._dynamo.config.patch(recompile_limit=64):
        figures = race(case, device, rounds)
    shared = {"precision": str(case.dtype).removeprefix("torch."), "updates": case.updates}
    print(f"{name}: {case.updates} updates in {shared['precision']}")
    for path, row in figures.items():
        print(line(path, row), flush=True)
        if file:
            rows.append(file, name, path, **shared, rounds=rounds, **row)
    return not any("error" in row for row in figures.values())


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--results", type=Path, help="add a row for each path to this file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU")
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
    with torch.compiler.set_stance("force_eager" if arguments.dry_run else "default"):
        whole = [
            run_case(name, device(), arguments.rounds, arguments.results)
            for name in arguments.cases or CASES
        ]
    return int(not all(whole))


if __name__ == "__main__":
    sys.exit(main())
