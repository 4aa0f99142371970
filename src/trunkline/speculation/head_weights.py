"""An EAGLE-3 head's tensors, under one set of names, whichever exporter wrote them."""

from pathlib import Path

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.weights import PickledWeights, SafetensorsWeights, StoredWeights
from trunkline.sources.hub import weight_files
from trunkline.speculation.head_config import HeadConfig

_OTHER_NAMES = {
    "layers.0.": "midlayer.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}


class HeadWeights(StoredWeights):
    def __init__(self, folder: Path) -> None:
        pickled = weight_files(folder, pickles=True)[0].suffix == ".bin"
        self.folder = folder
        self._files = PickledWeights(folder) if pickled else SafetensorsWeights(folder)
        self._stored_names = {_usual_name(name): name for name in self._files.names}
        self.names = self._stored_names.keys()
        self._unread = set(self.names)

    def _read(self, name: str) -> Tensor:
        self._unread.discard(name)
        return self._files.stored(self._stored_names[name])

    def vocabulary(self, config: HeadConfig) -> list[int]:
        """`d2t` holds how far each of a reduced vocabulary's ids lies below the model's."""
        size, whole = config.scored_tokens, config.layer.vocab_size
        if size == whole:
            return list(range(size))
        offsets = self.stored("d2t").long().flatten().tolist() if "d2t" in self else []
        ids = [index + offset for index, offset in enumerate(offsets)]
        if len(ids) != size or min(ids) < 0 or max(ids) >= whole:
            lack = f"a d2t that maps its {size} tokens into the model's {whole}"
            raise StartupError(f"the head in {self.folder} lacks {lack}")
        return ids

    def refuse_unread(self) -> None:
        """Run without a part of its network, a head would only guess badly, and nobody would know why."""
        for name in sorted(self._unread):
            if name.startswith(("midlayer.", "layers.", "fc")) and name.endswith((".weight", ".bias")):
                raise StartupError(
                    f"the head in {self.folder} holds {self._stored_names[name]}, for which its config.json "
                    "and Trunkline's EAGLE-3 have no place"
                )


def _usual_name(name: str) -> str:
    name = name.removeprefix("model.")
    for other, usual in _OTHER_NAMES.items():
        if name.startswith(other):
            return usual + name.removeprefix(other)
    return name
