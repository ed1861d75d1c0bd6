from imr_fast.models import Inputs  # noqa: F401  # TEMPORARY
