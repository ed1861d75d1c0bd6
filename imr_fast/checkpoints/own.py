# TEMPORARY: the whole file
# ruff: noqa
# mypy: ignore-errors
import dataclasses

from imr_fast.checkpoints import format as _format
from imr_fast.checkpoints.format import Sections, save
from imr_fast.checkpoints.format import storable_weights as storable
from imr_fast.core.model import provenance_of, set_provenance
from imr_fast.files import checkpoint_header as read_header


class _Sections(dict):
    checkpoint = None


def write(path, model, sections, notes):
    known = provenance_of(model)
    seen = getattr(model, "_trained_on", known.trained_on)
    task = notes.get("run", {}).get("task")
    set_provenance(model, dataclasses.replace(known, trained_on=seen, task=task))
    _format.write_checkpoint(path, model, sections=sections, run=notes.get("run"))


def read(path):
    checkpoint = _format.read_checkpoint(path)
    sections = _Sections(checkpoint.sections)
    sections.checkpoint = checkpoint
    return sections, read_header(path)


def restore(sections, header, ema):
    return _format.build_model(sections.checkpoint, ema=ema)


def restore_into(model, sections, ema):
    return _format.fill_model(model, sections.checkpoint, ema=ema)
