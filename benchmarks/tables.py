"""Markdown tables from the results files: gpu-check's page, and those of docs/benchmarks.md.

python -m benchmarks.tables    rewrites the tables in the manual
"""

import json
import re

from benchmarks import rows
from benchmarks.processes import TIMED_OUT

RESULTS = rows.ROOT / "benchmarks" / "results"
MANUAL = rows.ROOT / "docs" / "benchmarks.md"
KERNELS_SHOWN = 4
OUTPUT_SHOWN = 1500  # characters, from the end


def table(header, lines):
    """Return a Markdown table, or nothing if it has no lines."""
    if not lines:
        return ""
    cells = [header, ["---"] * len(header), *lines]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in cells
    )


def newest(found):
    """Keep the last row of each measurement, in the order in which they first appear."""
    return list({(row["case"], row["path"], "kernels" in row): row for row in found}.values())


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(met):
    return "met" if met else "missed"


def _targets(row):
    stated = []
    if row.get("target"):
        stated.append(f"{row['target']:.3g}×: {_verdict(row['ratio'] >= row['target'])}")
    if row.get("most_ms"):
        stated.append(f"{row['most_ms']} ms: {_verdict(row['ms'] <= row['most_ms'])}")
    if row.get("most_gb"):
        stated.append(f"{row['most_gb']} GB: {_verdict(row['peak_gb'] <= row['most_gb'])}")
    return "; ".join(stated)


def speed(found, *, targets):
    """Return each of our paths beside its fastest baseline. Times are for one update."""
    header = ["Case", "Path", "Precision", "Ours, ms", "Baseline, ms", "Ratio", "Peak GB"]
    lines = []
    for row in found:
        if "versus" not in row or row["ms"] is None:
            continue
        ours = row["ms"] if "training" in row["case"] else row["ms"] / row["updates"]
        baseline = f"{_number(ours * row['ratio'])}, {row['versus']}"
        if row.get("failed_baselines"):
            baseline += f" (failed: {'; '.join(row['failed_baselines'])})"
        peak = f"{row['peak_gb']:.1f}" if row.get("peak_gb") else ""
        line = [f"`{row['case']}`", row["path"], row["precision"], _number(ours), baseline]
        line += [f"**{row['ratio']:.2f}×**", peak]
        lines.append([*line, _targets(row)] if targets else line)
    return table([*header, "Target"] if targets else header, lines)


def precision(found):
    header = ["Model", "Precision", "Mean", "Last", "Non-fixed", "Outcomes changed", "Reruns"]
    lines = []
    for row in found:
        if "outcomes_changed" in row:
            shares = row["accuracy"]["mean"], row["accuracy"]["last"], row["non_fixed_rate"]
            line = [f"`{row['case'].removeprefix('precision of ')}`", row["path"]]
            line += ["" if share is None else f"{share:.1%}" for share in shares]
            line += [f"{row['outcomes_changed']} of {row['examples']}", row["rerun_in_float32"]]
            lines.append(line)
    return table(header, lines)


def kernels(found):
    lines = []
    for row in found:
        if row.get("kernels"):
            total = row.get("kernels_ms") or sum(taken for *_, taken in row["kernels"])
            longest = row["kernels"][:KERNELS_SHOWN]
            shares = [f"`{name[:40]}` {taken / total:.0%}" for name, _, taken in longest]
            lines.append([f"`{row['case']}`", row["path"], ", ".join(shares)])
    return table(["Case", "Path", "Share of the kernels' time"], lines)


def memory(found):
    lines = [
        [
            row["case"],
            f"{row['bytes'] / 1e6:,.0f}",
            f"{row['baseline_bytes'] / 1e6:,.0f}, {row['versus']}",
            f"**{row['ratio']:.3g}**",
        ]
        for row in found
        if "baseline_bytes" in row
    ]
    return table(["Work", "Ours, MB", "Compared with, MB", "Ratio"], lines)


def _outcome(row):
    return {0: "ok", TIMED_OUT: "out of time"}.get(row["status"], f"failed ({row['status']})")


def commands(found):
    lines = [
        [f"`{row['path'][:70]}`", f"{row['ms'] / 1000:.1f}", _outcome(row)]
        for row in found
        if row["case"] == "command"
    ]
    return table(["Command", "Seconds", "Outcome"], lines)


def _stages(found):
    by_outcome = {}
    for row in found:
        if row["case"] == "stage" and (row["status"] or not row["path"].startswith("compile")):
            by_outcome.setdefault(_outcome(row), []).append(row["path"])
    return "\n".join(
        f"- **{outcome}:** {', '.join(names)}" for outcome, names in by_outcome.items()
    )


def _process_group(found):
    return "\n".join(
        f"Through {row['path']}, the losses {'agree' if row['agree'] else 'DIFFER'}: "
        f"{row['in_a_group']}, against {row['alone']} with no group."
        for row in found
        if row["case"] == "process group"
    )


def _outputs(found):
    """Return the paths' errors, and what was printed by `doctor` and by each failed process."""
    parts = [f"- `{r['case']}`, {r['path']}: {r['error']}" for r in found if "error" in r]
    for row in found:
        if row.get("status") or (row["case"], row["path"]) == ("stage", "doctor"):
            output = row["output"][-OUTPUT_SHOWN:] if row["status"] else row["output"]
            parts.append(
                f"<details><summary>{row['path']}: {_outcome(row)}</summary>\n\n"
                f"````text\n{output}\n````\n\n</details>"
            )
    return "\n\n".join(parts)


def _origin(row):
    versions = ", ".join(f"{name} {known}" for name, known in row["versions"].items() if known)
    changes = " with uncommitted changes" if row["dirty"] else ""
    return f"{row['card']}, at commit {row['commit']}{changes} ({versions})"


def page(found):
    """Return the page that sums up the rows of one card and commit."""
    found = newest(found)
    sections = {
        "Stages": _stages(found),
        "Speed": speed(found, targets=True),
        "16 bits against float32": precision(found),
        "The README's commands, with empty caches": commands(found),
        "Training in a process group of one": _process_group(found),
        "Memory": memory(found),
        "Time by kernel": kernels(found),
        "Output": _outputs(found),
    }
    parts = [f"## {title}\n\n{content}" for title, content in sections.items() if content]
    return "\n\n".join([f"# gpu-check: {_origin(found[0])}", *parts]) + "\n"


def gpu_tables():
    """Return the manual's tables for each card, from the last commit that was timed on it."""
    parts = []
    for file in sorted(RESULTS.glob("*.jsonl")):
        found = rows.read(file)
        timed = [row for row in found if "ratio" in row]
        if timed:
            found = newest(row for row in found if row["commit"] == timed[-1]["commit"])
            parts.append(f"**{_origin(timed[-1])}.**")
            parts += [speed(found, targets=False), precision(found), commands(found), memory(found)]
    return "\n\n".join(filter(None, parts))


def cpu_tables():
    """Return the manual's tables from what `make benchmark` has stored."""
    results = json.loads((RESULTS / "cpu.json").read_text(encoding="utf-8"))
    lines = []
    for row in results["times"]:
        if "ratio" in row and not row["path"].startswith("plain"):
            seconds = [_number(row["best"]), _number(row["best"] * row["ratio"])]
            work = row["case"].removesuffix(", CPU")
            if "seconds_each" in row:
                work += f", {row['path']}: {1000 * row['seconds_each']:.3f} ms more for each"
            if row.get("fixed_seconds"):
                work += f", which includes a fixed {row['fixed_seconds']:.2f} s"
            lines.append([work, *seconds, f"**{row['ratio']:.2f}×**"])
    machine = results["machine"]
    parts = [
        f"**{machine['processor']} (torch {machine['torch']}).**",
        table(["Work", "Ours, s", "Baseline, s", "Ratio"], lines),
        memory(results["memory"]),
    ]
    return "\n\n".join(filter(None, parts))


def manual():
    """Return docs/benchmarks.md, with the tables between its markers made afresh."""
    makers = {"gpu": gpu_tables, "cpu": cpu_tables}

    def fill(match):
        return f"<!-- {match[1]} tables -->\n{makers[match[1]]()}\n<!-- end -->"

    text = MANUAL.read_text(encoding="utf-8")
    return re.sub(r"<!-- (\w+) tables -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    MANUAL.write_text(manual(), encoding="utf-8")
