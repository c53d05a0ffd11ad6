"""Several models, embeddings and stored results side by side."""
