"""Computing a report. A batch goes one way: fitting, share, schedule, window, ending, results."""
