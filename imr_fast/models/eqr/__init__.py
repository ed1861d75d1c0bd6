from imr_fast.models.eqr.config import EqRConfig  # noqa: F401
from imr_fast.models.eqr.model import EqR  # noqa: F401
from imr_fast.models.hrm.model import HRM  # noqa: F401
