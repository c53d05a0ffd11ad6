"""Query cells against a reference: novelty, transferred labels and calibration."""
