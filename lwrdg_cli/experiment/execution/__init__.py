"""Execution of a plan's tasks, on this machine or on a dask cluster."""
