from imr_fast.evaluation.solve import solve_batch  # noqa: F401  # TEMPORARY
