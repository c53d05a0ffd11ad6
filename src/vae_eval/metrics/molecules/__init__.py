"""Molecular cross-validation (Batson et al. 2019)."""
