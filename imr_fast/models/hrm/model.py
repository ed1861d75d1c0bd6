"""HRM (Wang et al., 2025): TRM's recurrence, with a network for each of the two states."""

from dataclasses import dataclass, replace
from typing import Any, cast

from imr_fast.errors import check_count
from imr_fast.models.eqr.config import EqRConfig
from imr_fast.models.eqr.layer import Layer
from imr_fast.models.eqr.model import EqR


@dataclass(frozen=True, kw_only=True, repr=False)
class HRMConfig(EqRConfig):
    high_layers: int = 4  # `layers` counts those of the low state

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("high_layers", self.high_layers, 1, 1024)


class HRM(EqR):
    """In `layers`, the low state's come first."""

    _presets = {  # noqa: RUF012
        "sudoku": HRMConfig(
            cells=None,
            layers=4,
            mixing="attention",
            prefix=1,
            low_updates=2,
            damping=1.0,
            noise=0.0,
            stored_start=True,
        )
    }

    def __init__(self, preset: str = "sudoku", **sizes: Any) -> None:
        super().__init__(preset, **sizes)
        self._title, self._high_layers = "HRM", cast(HRMConfig, self.config).high_layers
        self.high_layers = self._high_layers
        self.model_info = replace(self.model_info, title="HRM")
        self.layers.extend(Layer(self.config) for _ in range(self._high_layers))
