# TEMPORARY
import sys
from typing import Any

from imr_fast.evaluation import loop


class Lag(loop.AsyncReader[loop.T]):
    def catch_up(self, leaving: int = 0) -> Any:
        return list(super().catch_up(leaving))


vars(loop).update(Lag=Lag, fitting_size=loop.shrunk_size)
sys.modules[__name__] = loop
