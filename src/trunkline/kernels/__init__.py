"""One small interface, with a back end for each kind of hardware."""
