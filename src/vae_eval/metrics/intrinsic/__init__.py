"""Training curves, the null model, and generated against real cells."""
