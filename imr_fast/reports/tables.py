"""A report's figures as tables and sentences, for the terminal, the page and Markdown alike."""

import itertools
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from imr_fast.reports.report import ATTEMPTS, READOUTS, REGIMES, STABILITY, Difference, Figures

MOST_DEPTHS = 10  # in the table of perplexities
MOST_TOKENS = 20  # in the table of tokens that keep changing
_STABILITY_HEADER = [name.replace("_", " ") for name in STABILITY]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Anywhere; an underscore unless it is within a word; and at the start of a line.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|(?<=^\d)[.)](?= )")

Differences = Mapping[tuple[str, str], Difference | None]  # by two labels. None is not known


def printable(text: str) -> str:
    """Spell out each control character but newline and tab, so that no terminal obeys it."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def in_markdown(text: str) -> str:
    """Escape all that Markdown or HTML would read as markup."""
    text = _MARKUP.sub(r"\\\g<0>", printable(text).replace("\n", " "))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


@dataclass
class Table:
    """Cells of text under a title. The first `keys` columns say what a row is about."""

    title: str
    header: list[str]
    rows: list[list[str]]
    keys: int = 1

    def markdown(self) -> str:
        lines = [list(map(in_markdown, line)) for line in (self.header, *self.rows)]
        lines.insert(1, ["---"] * len(self.header))
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{in_markdown(self.title)}\n\n{body}"


def spread(values: Sequence[float | None], form: str, scale: int = 1) -> str:
    """Format one value, or the mean ± sd of several seeds' values. Unknown ones are left out."""
    known = [scale * value for value in values if value is not None]
    if not known:
        return "–"
    if len(known) == 1:
        return format(known[0], form)
    return f"{statistics.mean(known):{form}} ± {statistics.stdev(known):{form}}"


def percent(shares: Sequence[float | None]) -> str:
    return spread(shares, ".1f", scale=100)


def lookup(figures: Any, *keys: str) -> Any:
    """Follow keys into a report. Returns None where it has no such figure."""
    for key in keys:
        if figures is None:
            break
        figures = figures.get(key)
    return figures


@dataclass(frozen=True)
class Curve:
    """A figure that a report holds for each readout and depth."""

    label: str
    keys: tuple[str, ...]  # where it lies in a report, or in a group's section
    is_share: bool = False

    def format(self, values: Sequence[float | None]) -> str:
        """Format the seeds' values. A figure that one seed lacks is left blank."""
        if None in values:
            return spread([], "")
        return percent(values) if self.is_share else spread(values, ".4g")


ACCURACY = Curve("whole-grid accuracy (%)", ("accuracy",), is_share=True)
PERPLEXITY = Curve("perplexity", ("perplexity",))


@dataclass
class Entry:
    """One readout of one model, with a report for each seed: a table's row, or a plot's line."""

    label: str
    readout: str
    reports: list[Figures]

    @property
    def is_extrapolated(self) -> bool:
        return any(report["extrapolated"] for report in self.reports)

    @property
    def marked(self) -> str:
        """The label, with a star if stopping early has changed the figures."""
        return f"{self.label}*" if self.is_extrapolated else self.label

    def figures(self, *keys: str) -> list[Any]:
        """Return each seed's figure under these keys."""
        return [lookup(report, *keys) for report in self.reports]

    def at_depth(self, curve: Curve, depth: int, group: tuple[str, ...] = ()) -> str:
        curves = self.figures(*group, *curve.keys, self.readout)
        return curve.format([values[depth - 1] if values else None for values in curves])

    def ends(self, curves: list[Curve], group: tuple[str, ...] = ()) -> list[str]:
        """Format the curves' values at the full depth, for all examples or for a group."""
        return [self.at_depth(curve, self.reports[0]["depth"], group) for curve in curves]

    def stability(self, group: tuple[str, ...] = ()) -> list[str]:
        shares = (self.figures(*group, "stability", self.readout, name) for name in STABILITY)
        return list(map(percent, shares))

    def share_of_examples(self, group: tuple[str, ...]) -> str:
        counts = zip(self.figures(*group, "examples"), self.figures("examples"), strict=True)
        return percent([(count or 0) / total for count, total in counts])


def entries_of(report: Figures) -> list[Entry]:
    return [Entry(readout, readout, [report]) for readout in READOUTS]


def reports_of(entries: Sequence[Entry]) -> list[Figures]:
    return [report for entry in entries for report in entry.reports]


def curves_of(entries: Sequence[Entry]) -> list[Curve]:
    """List the curves that the reports have. The first leads: perplexity for text, or accuracy."""
    reports = reports_of(entries)
    is_text = all(report.get("perplexity") for report in reports)
    cells = "token accuracy (%)" if is_text else "cell accuracy (%)"
    usual = [Curve(cells, ("cell_accuracy",), is_share=True), Curve("loss", ("loss",))]
    curves = [PERPLEXITY if is_text else ACCURACY]
    curves += [curve for curve in usual if any(lookup(report, *curve.keys) for report in reports)]
    known = {ACCURACY.keys, *(curve.keys for curve in curves)}
    for key, value in reports[0].items():  # those that a task derives from its loss
        if isinstance(value, dict) and isinstance(value.get("mean"), list) and (key,) not in known:
            curves.append(Curve(key, (key,)))
    taken = {curve.label for curve in curves}
    for name in dict.fromkeys(name for report in reports for name in report.get("metrics", {})):
        curves.append(Curve(f"{name} (own)" if name in taken else name, ("metrics", name)))
    return curves


def groups_of(entries: Sequence[Entry]) -> list[str]:
    """Name the groupings that have several values, each with as many examples in every report."""

    def sizes(report: Figures, name: str) -> dict[str, int]:
        return {value: group["examples"] for value, group in report.get(f"by_{name}", {}).items()}

    first, *others = reports_of(entries)
    return [
        name
        for name in first["grouped_by"]
        if len(sizes(first, name)) > 1
        and all(sizes(report, name) == sizes(first, name) for report in others)
    ]


@dataclass
class Tables:
    """All tables of a report or a comparison. A page has its plots between the two kinds."""

    headline: list[Table]
    details: list[Table]

    @property
    def all(self) -> list[Table]:
        return [*self.headline, *self.details]


def report_tables(report: Figures) -> Tables:
    """Make the tables of one report."""
    entries = entries_of(report)
    mean, last = entries
    found = tables(entries, "readout", {(mean.marked, last.marked): report.get("mean_minus_last")})
    if report.get("tokens"):
        found.details[:0] = _token_tables(report["tokens"])
    return found


def tables(
    entries: Sequence[Entry],
    label: str,
    differences: Differences,
) -> Tables:
    """Make the tables that have a row for each entry.

    Args:
        entries: The rows.
        label: The header of the column that names the entries.
        differences: The paired differences to show.
    """
    reports = reports_of(entries)
    lead, *further = curves_of(entries)
    if lead is PERPLEXITY:
        headline = [_perplexity_table(entries)]
    else:
        headline = [_accuracy_table(entries, label)]
    if all("voted_puzzles" in report for report in reports):
        headline.append(_votes_table(entries, label))
    if further:
        title = f"Further figures at depth {reports[0]['depth']:,}"
        rows = [[entry.marked, *entry.ends(further)] for entry in entries]
        headline.append(Table(title, [label, *(curve.label for curve in further)], rows))

    details = [_fixed_table(entries, label)] if lead is ACCURACY else []
    groups = groups_of(entries)
    if all(report["lyapunov"] for report in reports):
        details += _regime_tables(entries, label, lead)
        groups = [name for name in groups if name != "regime"]
    details += [_group_table(entries, label, name, lead, further) for name in groups]
    if differences and lead is ACCURACY:
        headline.append(_differences_table(differences))
    elif differences and any(report["accuracy"][r][-1] for report in reports for r in READOUTS):
        details.append(_differences_table(differences))  # a text is seldom right in every token
    return Tables(headline, details)


def _accuracy_table(entries: Sequence[Entry], label: str) -> Table:
    first = entries[0].reports[0]
    has_rules = all(report["valid"] for report in reports_of(entries))
    rows = []
    for entry in entries:
        valid = [percent(entry.figures("valid", entry.readout))] if has_rules else []
        rows.append([entry.marked, *entry.ends([ACCURACY]), *valid, *entry.stability()])
    title = (
        f"Whole-grid accuracy at depth {first['depth']:,}, and stability over the last "
        f"{first['stability_window']} depths (%)"
    )
    accuracy = ["equals the label", "valid by the rules"] if has_rules else ["accuracy"]
    return Table(title, [label, *accuracy, *_STABILITY_HEADER], rows)


def _perplexity_table(entries: Sequence[Entry]) -> Table:
    """List the depths that were scored; or of many, the powers of two and the last."""
    curves = [entry.figures(*PERPLEXITY.keys, entry.readout)[0] for entry in entries]
    full = len(curves[0])
    depths = [n for n in range(1, full) if any(curve[n - 1] is not None for curve in curves)]
    if len(depths) >= MOST_DEPTHS:
        depths = [depth for depth in depths if depth.bit_count() == 1]
    rows = [
        [f"{depth:,}", *(entry.at_depth(PERPLEXITY, depth) for entry in entries)]
        for depth in [*depths, full]
    ]
    return Table("Perplexity by depth", ["depth", *(entry.marked for entry in entries)], rows)


def _differences_table(differences: Differences) -> Table:
    rows = []
    for pair, found in differences.items():
        if found is None:
            rows.append([*pair, "–", "–"])
        else:
            interval = f"{100 * found['low']:+.1f} to {100 * found['high']:+.1f}"
            rows.append([*pair, f"{100 * found['accuracy']:+.1f}", interval])
    title = "Difference in accuracy on the same examples (percentage points)"
    return Table(
        title, ["accuracy of", "minus that of", "difference", "95% interval"], rows, keys=2
    )


def _votes_table(entries: Sequence[Entry], label: str) -> Table:
    names = [f"pass@{attempts}" for attempts in ATTEMPTS]
    rows = [
        [entry.marked, *(percent(entry.figures(name, entry.readout)) for name in names)]
        for entry in entries
    ]
    puzzles = entries[0].reports[0]["voted_puzzles"]
    title = f"By a vote over the augmentations of {puzzles:,} puzzles (%)"
    return Table(title, [label, *names], rows)


def _fixed_table(entries: Sequence[Entry], label: str) -> Table:
    """Make the paper's Table 1."""
    rows = []
    for entry, name in itertools.product(entries, ("fixed", "non_fixed")):
        group = ("groups", name)
        cells = [entry.share_of_examples(group), *entry.stability(group)]
        rows.append([entry.marked, name.replace("_", "-"), *cells])
    title = "Stability within fixed and non-fixed trajectories (%)"
    return Table(title, [label, "group", "of all", *_STABILITY_HEADER], rows, keys=2)


def _scores(entry: Entry, lead: Curve, group: tuple[str, ...]) -> list[str]:
    """Format a group's leading figure and, unless the examples are texts, its stability."""
    return entry.ends([lead], group) + (entry.stability(group) if lead is ACCURACY else [])


def _scores_header(lead: Curve) -> list[str]:
    return ["accuracy", *_STABILITY_HEADER] if lead is ACCURACY else [lead.label]


def _regime_tables(entries: Sequence[Entry], label: str, lead: Curve) -> list[Table]:
    """Split by regime. A seed that has no example of a regime counts only towards its share."""
    scores = []
    medians = []
    for regime, entry in itertools.product(REGIMES, entries):
        group = ("by_regime", regime)
        having = [report for report in entry.reports if lookup(report, *group)]
        if not having:
            continue
        known = Entry(entry.label, entry.readout, having)
        cells = [entry.share_of_examples(group), *_scores(known, lead, group)]
        scores.append([regime, entry.marked, *cells])
        exponent = spread(known.figures(*group, "median_lyapunov"), ".3f")
        depth = spread(known.figures(*group, "median_settled_at", entry.readout), ",.0f")
        medians.append([regime, entry.marked, exponent, depth])
    score_header = ["regime", label, "of all", *_scores_header(lead)]
    median_header = ["regime", label, "largest exponent", "settled at depth"]
    return [
        Table("By regime (%)", score_header, scores, keys=2),
        Table("Medians by regime", median_header, medians, keys=2),
    ]


def _group_table(
    entries: Sequence[Entry], label: str, name: str, lead: Curve, further: list[Curve]
) -> Table:
    rows = []
    for value, section in entries[0].reports[0][f"by_{name}"].items():
        group = (f"by_{name}", value)
        for entry in entries:
            cells = _scores(entry, lead, group) + entry.ends(further, group)
            rows.append([value, str(section["examples"]), entry.marked, *cells])
    trait = name.replace("_", " ")
    header = [trait, "examples", label, *_scores_header(lead)]
    header += [curve.label for curve in further]
    return Table(f"By {trait} (%)", header, rows, keys=3)


def token_rows(traces: list[Figures]) -> list[dict[str, Any]]:
    """Turn report["tokens"], which has a list for each figure, into a dict for each token."""
    rows = []
    for trace in traces:
        columns = {name: values for name, values in trace.items() if isinstance(values, list)}
        for position, values in enumerate(zip(*columns.values(), strict=True)):
            figures = dict(zip(columns, values, strict=True))
            rows.append({"example": trace["example"], "position": position, **figures})
    return rows


def _token_tables(traces: list[Figures]) -> list[Table]:
    """Count the tokens whose prediction keeps changing, and list the first of them."""
    tokens = token_rows(traces)
    groups = {"all": tokens}
    for regime in REGIMES:
        groups[regime] = [token for token in tokens if token.get("regime") == regime]
    counts = []
    for name, members in groups.items():
        if members:
            changing = (sum(token[f"{each}_changing"] for token in members) for each in READOUTS)
            counts.append([name, f"{len(members):,}", *(f"{count:,}" for count in changing)])
    header = ["regime", "tokens", *(f"{readout} keeps changing" for readout in READOUTS)]
    found = [Table(f"The tokens of the first {len(traces):,} examples", header, counts)]

    rows: list[list[str]] = []
    for token in tokens:
        readouts = [readout for readout in READOUTS if token[f"{readout}_changing"]]
        if readouts and len(rows) < MOST_TOKENS:
            texts = [repr(token[key]) for key in ("text", "mean_prediction", "last_prediction")]
            place = f"{token['example']}:{token['position']}"
            rows.append([place, *texts, ", ".join(readouts), token.get("regime") or "–"])
    if rows:
        header = ["example: position", "after", "mean says", "last says", "changing", "regime"]
        found.append(
            Table("The first tokens whose prediction keeps changing", header, rows, keys=2)
        )
    return found


def _tf32(report: Figures) -> str:
    """Say what float32 meant, where a GPU leaves a doubt and the report knows."""
    if report["tf32"]:
        return " as TF32"
    if report["tf32"] is False and report["device"] != "cpu":
        return " without TF32"
    return ""


def precision_of(report: Figures) -> str:
    name = report["precision"]
    if name == "float32":
        return name + _tf32(report)
    if name == "as given" and report["tf32"]:
        return f"{name}, with TF32"
    return name


def caveats(report: Figures) -> list[str]:
    """Return the report's notes: what the model was trained on, and all that had to be assumed."""
    if report["assumption"].startswith("assumed"):
        return [f"It {report['assumption']}.", *report["notes"]]
    return report["notes"]


def remarks(report: Figures) -> list[str]:
    """Return the sentences that a reader must know beside a report's tables."""
    lines = [
        f"{report['examples']:,} examples of {report['data']}; {report['backend']} backend, "
        f"{precision_of(report)}, noise {report['noise']}, seed {report['seed']}; "
        f"{report['updates']:,} recurrent updates in {report['seconds']:.0f} s.",
        *caveats(report),
    ]
    if report.get("perplexity"):
        lines.append(f"{percent([report['non_fixed_rate']])}% of the trajectories are non-fixed.")
    if report["burn_in"]:
        lines.append(f"The mean begins after a burn-in of {report['burn_in']:,}.")
    if report["rerun_in_float32"]:
        lines.append(
            f"{report['rerun_in_float32']:,} examples overflowed float16, and were run again in "
            f"float32{_tf32(report)}. The figures are those of that run."
        )
    if report["non_finite"]:
        lines.append(
            f"The state of {report['non_finite']:,} examples turned non-finite. They count as "
            "unsolved, and belong to no stability class."
        )
    star = "*" if report["extrapolated"] else ""
    if report.get("restart_accuracy"):
        shares = report["restart_accuracy"].items()
        scores = ", ".join(f"{name} {percent([share])}%{star}" for name, share in shares)
        lines.append(f"With {report['restarts']} restarts (the tables show the first): {scores}.")
    if "max_confidence_accuracy" in report:
        lines.append(f"Max-confidence readout: {percent([report['max_confidence_accuracy']])}%.")
    if report["extrapolated"]:
        factor = (report["updates"] + report["updates_saved"]) / report["updates"]
        lines.append(
            f"* Extrapolated after depth {report['extrapolated']['after_depth']:,}: "
            f"{report['stopped_examples']:,} examples stopped early, which saved "
            f"{report['updates_saved']:,} updates ({factor:.1f}× fewer). Their last states were "
            "not computed, so the last-state figures and the share of non-fixed trajectories are "
            "only a guess."
        )
    return lines
