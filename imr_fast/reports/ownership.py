from imr_fast.reports.write import COMPARISON, REPORT, check_replaceable, written_in  # noqa: F401  # TEMPORARY
