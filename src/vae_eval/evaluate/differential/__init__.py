"""Whether differential expression from a model can be believed."""
