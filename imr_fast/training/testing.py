"""The final evaluation, and its data, which is read and checked before the first update."""

import dataclasses
from collections.abc import Sequence

from imr_fast import tasks
from imr_fast.data.dataset import DataSet
from imr_fast.evaluation.checking import overlap_note, unscored_examples
from imr_fast.evaluation.fitting import fit
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.reports.report import Report
from imr_fast.tasks.overlap import count_seen
from imr_fast.tasks.sources import first_that_fits, load_data, splits_of
from imr_fast.training.loop import Listener
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup
from imr_fast.training.supplied import Supplied


def _source(settings: Settings, supplied: Supplied) -> DataSet | str | None:
    """None if only the validation puzzles are held out."""
    if "test_data" in supplied.data:
        return supplied.data["test_data"]
    if settings.test_data is not None:
        splits_of(settings.test_data)  # a wrong path is refused even if it will not be read
        return settings.test_data
    has_own = "data" not in supplied.data and "test" in splits_of(settings.data)
    return settings.data if has_own else None


def checked_test_data(
    settings: Settings, supplied: Supplied, setup: Setup
) -> tuple[DataSet | None, list[str]]:
    """With what must be said of it. None if the run ends with no evaluation."""
    source, limit = _source(settings, supplied), settings.test_examples
    if not settings.evaluate:
        return None, []
    if source is None:
        name = f"{setup.validation.name} (the validation puzzles; no test split)"
        return dataclasses.replace(setup.validation, name=name), []

    def checked(source: DataSet | str) -> tuple[DataSet, list[str]]:
        data = load_data(source, "test", limit) if isinstance(source, str) else source
        data = data.with_parts(*(part.first(limit) for part in data.parts))
        task = tasks.choose(None if setup.is_assumed else setup.task, data, setup.model)[0]
        with setup.precision:
            fitted = fit(setup.model, data, task, "reference")
        unscored_examples(fitted.data, fitted.task)
        seen = count_seen(setup.model, task, fitted.data)
        return data, [overlap_note(seen, len(data))] if seen else []

    return first_that_fits(source, checked)


def final_evaluation(
    subjects: Sequence[Subject], setup: Setup, data: DataSet, settings: Settings, listen: Listener
) -> list[Report]:
    with setup.precision:
        return evaluate_all(
            subjects,
            data,
            task=None if setup.is_assumed else setup.task,
            progress=lambda done, total: listen("evaluating", done, total, {}),
            depth=settings.test_depth,
            limit=settings.test_examples,
            stability_window=settings.stability_window,
            backend=settings.backend,
            overwrite=True,
        )
