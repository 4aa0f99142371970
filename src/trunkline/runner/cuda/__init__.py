"""The runner for a GPU: launches that never wait, CUDA graphs, and the host tier's pinned memory."""
