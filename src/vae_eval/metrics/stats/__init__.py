"""Intervals, jackknife estimates and stratified samples."""
