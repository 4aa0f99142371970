import torch

# The models here are tiny, and torch's threads would fight the kernels' and the servers' for the cores.
torch.set_num_threads(1)
