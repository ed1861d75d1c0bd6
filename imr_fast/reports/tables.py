"""A report's figures as tables of text, for the terminal and the page alike."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from imr_fast.reports.report import (
    ATTEMPTS,
    READOUTS,
    REGIMES,
    STABILITY,
    Figures,
    further_curves,
    groups_of,
    scale_of,
)

_CLASSES = [name.replace("_", " ") for name in STABILITY]


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    keys: int = 1  # the first columns, which say what a row is


def spread(values: Sequence[float | None], scale: int, form: str) -> str:
    """A value; over several seeds, their mean ± sd."""
    known = [scale * value for value in values if value is not None]
    if len(known) < 2:
        return format(known[0], form) if known else "–"
    return f"{statistics.mean(known):{form}} ± {statistics.stdev(known):{form}}"


def percent(shares: Sequence[float | None]) -> str:
    return spread(shares, 100, ".1f")


@dataclass
class Entry:
    """One readout of one model: a report for each seed."""

    label: str
    readout: str
    reports: list[Figures]

    @property
    def marked(self) -> str:
        return self.label + "*" * any(report["extrapolated"] for report in self.reports)

    def cell(self, figure: Callable[[Figures], float | None]) -> str:
        return percent([figure(report) for report in self.reports])

    def cells(self, section: Callable[[Figures], Figures]) -> list[str]:
        """The accuracy, where a section has one, and the three stability classes."""
        sections = [section(report) for report in self.reports]
        cells = [percent([s["stability"][self.readout][c] for s in sections]) for c in STABILITY]
        if "accuracy" in sections[0]:
            cells.insert(0, percent([s["accuracy"][self.readout][-1] for s in sections]))
        return cells

    def further(self, section: Callable[[Figures], Figures], labels: list[str]) -> list[str]:
        """The ends of the other curves. One that a seed lacks is left blank."""
        cells = []
        for label in labels:
            curves = [further_curves(section(report)).get(label) for report in self.reports]
            ends = [curve[self.readout][-1] if curve else None for curve in curves]
            scale = scale_of(label)
            cells.append(spread([] if None in ends else ends, scale, ".1f" if scale > 1 else ".4g"))
        return cells


def further_labels(entries: list[Entry]) -> list[str]:
    reports = [report for entry in entries for report in entry.reports]
    return list(dict.fromkeys(label for report in reports for label in further_curves(report)))


def entries_of(report: Figures) -> list[Entry]:
    return [Entry(readout, readout, [report]) for readout in READOUTS]


def tables(entries: list[Entry], label: str = "readout") -> list[Table]:
    """The main table, the other curves' ends, the paper's Table 1, and one for each group."""
    first = entries[0].reports[0]
    main = Table(
        f"Whole-grid accuracy at depth {first['depth']:,}, and stability over the last "
        f"{first['stability_window']} depths (%)",
        [label, "accuracy", *_CLASSES],
        [[entry.marked, *entry.cells(lambda report: report)] for entry in entries],
    )
    if all(report["valid"] for entry in entries for report in entry.reports):
        main.header[1:2] = ["equals the label", "valid by the rules"]
        for row, entry in zip(main.rows, entries, strict=True):
            row.insert(2, percent([report["valid"][entry.readout] for report in entry.reports]))
    found = [main]
    if all("voted_puzzles" in report for entry in entries for report in entry.reports):
        found.append(_votes(entries, label))
    if labels := further_labels(entries):
        rows = [[entry.marked, *entry.further(lambda report: report, labels)] for entry in entries]
        found.append(Table(f"Further figures at depth {first['depth']:,}", [label, *labels], rows))
    found.append(_groups(entries, label))
    reports = [report for entry in entries for report in entry.reports]
    names = groups_of(reports)
    if all(report.get("lyapunov") for report in reports):
        found += _regimes(entries, label)
        names = [name for name in names if name != "regime"]
    return found + [_by_group(entries, label, name) for name in names]


def _votes(entries: list[Entry], label: str) -> Table:
    names, puzzles = [f"pass@{k}" for k in ATTEMPTS], entries[0].reports[0]["voted_puzzles"]
    rows = [
        [
            entry.marked,
            *(percent([r[name][entry.readout] for r in entry.reports]) for name in names),
        ]
        for entry in entries
    ]
    return Table(
        f"By a vote over the augmentations of {puzzles:,} puzzles (%)", [label, *names], rows
    )


def _regimes(entries: list[Entry], label: str) -> list[Table]:
    """A seed that has no example of a regime counts only towards its share."""
    scores, settling = [], []
    for regime, entry in itertools.product(REGIMES, entries):
        sections = [report.get("by_regime", {}).get(regime) for report in entry.reports]
        if not (known := [section for section in sections if section]):
            continue
        pairs = zip(sections, entry.reports, strict=True)
        share = percent([(s["examples"] if s else 0) / r["examples"] for s, r in pairs])
        cells = Entry(entry.label, entry.readout, known).cells(lambda section: section)
        scores.append([regime, entry.marked, share, *cells])
        depths = spread([s["median_settled_at"][entry.readout] for s in known], 1, ",.0f")
        exponents = spread([s["median_lyapunov"] for s in known], 1, ".3f")
        settling.append([regime, entry.marked, exponents, depths])
    header = ["regime", label]
    return [
        Table("By regime (%)", [*header, "of all", "accuracy", *_CLASSES], scores, 2),
        Table("Medians by regime", [*header, "largest exponent", "settled at depth"], settling, 2),
    ]


def _groups(entries: list[Entry], label: str) -> Table:
    rows = []
    for entry in entries:
        for group in ("fixed", "non_fixed"):
            share = entry.cell(lambda r, g=group: r["groups"][g]["examples"] / r["examples"])  # type: ignore[misc]
            cells = entry.cells(lambda r, g=group: r["groups"][g])  # type: ignore[misc]
            rows.append([entry.marked, group.replace("_", "-"), share, *cells])
    header = [label, "group", "of all", *_CLASSES]
    return Table("Stability within fixed and non-fixed trajectories (%)", header, rows, 2)


def _by_group(entries: list[Entry], label: str, name: str) -> Table:
    rows, labels, trait = [], further_labels(entries), name.replace("_", " ")
    for value, figures in entries[0].reports[0][f"by_{name}"].items():

        def section(report: Figures, value: str = value) -> Figures:
            return report[f"by_{name}"][value]

        for entry in entries:
            cells = [*entry.cells(section), *entry.further(section, labels)]
            rows.append([value, str(figures["examples"]), entry.marked, *cells])
    header = [trait, "examples", label, "accuracy", *_CLASSES, *labels]
    return Table(f"By {trait} (%)", header, rows, 3)


def _tf32(report: Figures) -> str:
    """What float32 meant. Only a GPU leaves a doubt, and older reports do not say."""
    if report.get("tf32"):
        return " as TF32"
    return " without TF32" if report.get("tf32") is False and report["device"] != "cpu" else ""


def precision_of(report: Figures) -> str:
    name = report["precision"]
    if name == "float32":
        return name + _tf32(report)
    return f"{name}, with TF32" if name == "as given" and report.get("tf32") else name


def remarks(report: Figures) -> list[str]:
    """What a reader must know beside the tables."""
    lines = [
        f"{report['examples']:,} examples of {report['data']}; {report['backend']} backend, "
        f"{precision_of(report)}, noise {report['noise']}, seed {report['seed']}; "
        f"{report['updates']:,} updates in {report['seconds']:.0f} s."
    ]
    if (assumption := report.get("assumption", "")).startswith("assumed"):
        lines.append(f"It {assumption}.")
    lines += report.get("notes", [])
    if report.get("burn_in"):
        lines.append(f"The mean leaves out the first {report['burn_in']:,} updates.")
    if reruns := report.get("rerun_in_float32"):
        lines.append(
            f"{reruns:,} examples overflowed float16, and were run again in "
            f"float32{_tf32(report)}. The figures are those of that run."
        )
    if report["non_finite"]:
        lines.append(
            f"The state of {report['non_finite']:,} examples turned non-finite. They count as "
            "unsolved, and belong to no stability class."
        )
    if extrapolated := report["extrapolated"]:
        factor = (report["updates"] + report["updates_saved"]) / report["updates"]
        lines.append(
            f"* Extrapolated after depth {extrapolated['after_depth']:,}: "
            f"{report['stopped_examples']:,} examples stopped early, which saved "
            f"{report['updates_saved']:,} updates ({factor:.1f}× fewer). Their last states were "
            "not computed, so the last-state figures are only a guess."
        )
    if chosen := report.get("restart_accuracy"):
        scores = ", ".join(f"{name} {percent([share])}%" for name, share in chosen.items())
        lines.append(f"With {report['restarts']} restarts (the tables show the first): {scores}.")
    if "max_confidence_accuracy" in report:
        lines.append(f"Max-confidence readout: {percent([report['max_confidence_accuracy']])}%.")
    return lines
