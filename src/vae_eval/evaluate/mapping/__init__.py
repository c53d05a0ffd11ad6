"""A query mapped onto a reference."""
