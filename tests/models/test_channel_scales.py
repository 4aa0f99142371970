"""Stored codes are read with scales that each start works out anew, so those must stay as they are."""

import torch

from tests.kernels.reference import ReferenceKernels
from tests.tiny import tiny_config
from trunkline.models.channel_scales import INT8_KV_REVISION, AttentionWeights, attention_cache
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import Weights
from trunkline.runner.loading import read_model_config
from trunkline.sources.folder import FolderSource
from trunkline.sources.shapes import Heads


class OneInput(Weights):
    """Each channel is made from one input, and read by one output."""

    def __init__(self, **channels):
        self._channels = channels

    def __contains__(self, name):
        return name.removesuffix(".weight") in self._channels

    def get(self, name, *shape):
        weight = torch.zeros(shape)
        (weight if name == "o.weight" else weight.T)[0] = torch.tensor(self._channels[name[0]])
        return weight


def test_the_scales_of_this_revision(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    weights = OneInput(q=[1, 7, 5, 2], k=[7, 1, 1, 5], v=[2, 8, 3, 4], o=[8, 2, 0, 8])
    config, kernels = read_model_config(FolderSource(tmp_path)), ReferenceKernels(torch.float32)
    load = LayerLoader(config, weights, kernels, int8_kv=True)
    names = AttentionWeights(*"qkvo", inputs=3, has_bias=False, norms=None, turned=2)
    keys, values = attention_cache(load, Heads(1, 1, 4), names).channel_scales
    # The pair that turns has a size of 5 on both sides. Keys times queries are then 25, 25, 5 and 10.
    shares = torch.tensor([[25, 25, 5, 10]]) / 16.25
    torch.testing.assert_close(keys, torch.tensor([5, 5, 1, 5]) / shares.sqrt())
    shares = torch.tensor([[1, 1, 1 / 16, 2]])  # a value that nothing reads still gets the least share
    torch.testing.assert_close(values, torch.tensor([2, 8, 3, 4]) / shares.sqrt())
    assert INT8_KV_REVISION == 1
