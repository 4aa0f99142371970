"""The kernel interface in Triton. Nothing is specialized on a step's sizes, so warming up is finite."""
