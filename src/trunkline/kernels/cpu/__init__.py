"""The kernel interface over the C++ kernels in csrc/."""
