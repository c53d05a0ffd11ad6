"""Run work on Dask's schedulers."""
