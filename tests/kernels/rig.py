"""Lets a kernel's test give its weights as plain tensors."""

from trunkline.kernels.formats import ExpertParts, StoredPart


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

    def pack_experts(self, gates, ups, downs):
        experts = zip(gates, ups, downs, strict=True)
        return self.kernels.pack_experts(ExpertParts(*self._parts(*weights)) for weights in experts)

    def _parts(self, *weights):
        return [StoredPart.of(weight, self._quantize) for weight in weights]
