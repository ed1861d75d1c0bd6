import pytest

from imr_fast.reports import plots


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing takes most of a small evaluation's time, so only the tests of pictures do it."""
    if not any(word in request.node.name for word in ("plot", "notebook")):
        monkeypatch.setattr(plots, "accuracy_plots", lambda _: {})
