"""Alignment of paired modalities, and predictions of one from another."""
