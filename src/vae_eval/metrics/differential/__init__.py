"""Fold changes, calls of differential expression, and the support that counts give them."""
