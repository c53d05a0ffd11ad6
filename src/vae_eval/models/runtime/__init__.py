"""Share torch among threads, and compute on its devices."""
