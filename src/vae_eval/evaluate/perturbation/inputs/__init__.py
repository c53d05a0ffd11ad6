"""Read the true and the predicted responses."""
