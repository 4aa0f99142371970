"""The log: its formats, a writer that never blocks, and how each kind of process sets them up."""
