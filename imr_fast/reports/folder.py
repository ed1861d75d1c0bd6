from imr_fast.reports.plots import accuracy_plots  # noqa: F401  # TEMPORARY
from imr_fast.reports.write import write_figures, write_page  # noqa: F401  # TEMPORARY
