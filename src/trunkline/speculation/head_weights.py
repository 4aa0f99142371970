"""An EAGLE-3 head's tensors, under one set of names, whichever exporter wrote them."""

from pathlib import Path

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.weights import PickledWeights, SafetensorsWeights, StoredWeights
from trunkline.sources.config import ModelConfig
from trunkline.sources.files import read_json
from trunkline.sources.hub import weight_files
from trunkline.sources.shapes import SLIDING
from trunkline.speculation.head_config import LAYER_IDS, HeadConfig, read_head_config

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
        """Run without a part of its network, a head would only draft badly, and nobody would know why."""
        for name in sorted(self._unread):
            if name.startswith(("midlayer.", "layers.", "fc")) and name.endswith((".weight", ".bias")):
                raise StartupError(
                    f"the head in {self.folder} holds {self._stored_names[name]}, for which its config.json "
                    "and Trunkline's EAGLE-3 have no place"
                )


def head_revisions(folder: Path, model: ModelConfig, *, dummy: bool) -> list[str]:
    """Fixes that changed what this head computes. See `sources/revisions.py`: the names are stored."""
    raw, config = read_json(folder / "config.json"), read_head_config(folder, model)
    speculators = "speculators_model_type" in raw
    options = raw | (raw.get("transformer_layer_config" if speculators else "eagle_config") or {})
    earlier_layers = tuple(layer if speculators else layer + 1 for layer in options.get(LAYER_IDS) or ())
    earlier_layers = earlier_layers or (2, model.layers // 2, model.layers - 3)
    has_partial_rope = config.rotary_dim != config.layer.heads.dim
    # No version before these fixes read a pickled head, and it is too slow to read twice.
    tensors = HeadWeights(folder).names if not dummy and any(folder.glob("*.safetensors")) else ()
    affected = {
        f"taps {config.aux_layers}": config.aux_layers != earlier_layers,
        "fc_norm": config.fc_norm,
        "rope": has_partial_rope or SLIDING in (options.get("rope_parameters") or {}),
        "key norm": "midlayer.self_attn.k_norm.weight" in tensors,
        "fc bias": "fc.bias" in tensors,
        "dummy names": dummy and speculators,  # a random weight is seeded by its name
    }
    return [name for name, applies in affected.items() if applies]


def _usual_name(name: str) -> str:
    name = name.removeprefix("model.")
    for other, usual in _OTHER_NAMES.items():
        if name.startswith(other):
            return usual + name.removeprefix(other)
    return name
