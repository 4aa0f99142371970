"""Lets a kernel's test give its weights as plain tensors."""

from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import SILU


class TensorWeights:
    """A back end whose `pack` methods take tensors. With `int8`, they are quantized."""

    def __init__(self, kernels, int8=False):
        self.kernels = kernels
        self._quantize = "int8" if int8 else None

    def __getattr__(self, name):
        return getattr(self.kernels, name)

    def pack(self, weight, exact=False):
        return self.kernels.pack([StoredPart.of(weight, None if exact else self._quantize)])

    def pack_gated(self, gate, up):
        return self.kernels.pack(self._parts(gate, up), gated=True)

    def pack_experts(self, gates, ups, downs, activation=SILU, biases=None):
        experts = zip([None] * len(ups) if gates is None else gates, ups, downs, strict=True)
        parts = (ExpertParts(*self._parts(*weights)) for weights in experts)
        return self.kernels.pack_experts(parts, activation, biases)

    def pack_by_head(self, weights):
        return self.kernels.pack_by_head(self._parts(*weights))

    def _parts(self, *weights):
        return [None if weight is None else StoredPart.of(weight, self._quantize) for weight in weights]
