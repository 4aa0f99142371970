"""One short wiring file for each model family."""
