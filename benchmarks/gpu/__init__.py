"""Every check and benchmark that needs a GPU: `python -m benchmarks.gpu`."""
