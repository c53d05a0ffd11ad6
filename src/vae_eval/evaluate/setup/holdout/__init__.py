"""Which cells are held out: what the record and the split column claim, and how far that can be verified."""
