"""Batch mixing and the scIB suite."""
