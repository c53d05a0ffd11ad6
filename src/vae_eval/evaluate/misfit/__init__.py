"""Where the model is wrong: by cell, type, batch and gene, and on a map of the latent."""
