"""One evaluation a file, over a setup that computes shared work once."""
