"""One evaluation a file, over a context that computes shared work once."""
