"""Requests, and the one way to run their jobs: in this process, in workers or on Dask."""
