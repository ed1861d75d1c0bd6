from imr_fast.reports.report import Plane, Portrait  # noqa: F401  # TEMPORARY
