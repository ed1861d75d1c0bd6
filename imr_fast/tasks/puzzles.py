# TEMPORARY
# ruff: noqa
import types

from imr_fast.core.model import ModelInfo
from imr_fast.tasks import sources


def puzzles_for(source, config):
    tokens, cells = (getattr(config, size, None) for size in ("tokens", "cells"))
    info = ModelInfo(vocab_size=tokens, cells=cells, input_axes=1 if tokens else 3)
    return sources.puzzles_for(source, types.SimpleNamespace(model_info=info))
