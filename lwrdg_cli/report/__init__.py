"""Statistical tests, tables, plots and an HTML page, computed from scores."""
