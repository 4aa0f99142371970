"""The fingerprint under which an engine stores KV: all that the values and their layout depend on."""

from trunkline.kernels.quantizing import ROUNDING_REVISION
from trunkline.kernels.widening import WIDENED_FORMATS
from trunkline.models.channel_scales import INT8_KV_REVISION
from trunkline.runner.loading import read_model_config
from trunkline.settings import Settings
from trunkline.sources.revisions import family_revisions, weight_file_revisions
from trunkline.sources.source import ModelSource
from trunkline.speculation.head_weights import head_revisions


def kv_fingerprint(
    settings: Settings, model: ModelSource, drafter: ModelSource | None, dtype: str, device: str
) -> bytes:
    """Add a new setting only where it is not at its default, so that stored KV keeps its fingerprint."""
    depends_on = {"dtype": dtype, "load_format": settings.load_format}
    if settings.load_format == "dummy":  # each kind of device generates its own random weights
        depends_on["device"] = device
    if settings.quantize != "off":  # and each rounds weights in its own way
        depends_on["quantize"] = f"{settings.quantize} on {device}"
    if settings.kv_cache_dtype != "auto":
        depends_on["kv_cache_dtype"] = f"{settings.kv_cache_dtype}, revision {INT8_KV_REVISION}"
    uses_own_head = settings.speculate == "mtp"
    formats = model.block_formats(uses_own_head) | (drafter.block_formats() if drafter else set())
    if formats:  # a CPU multiplies the blocks, and a GPU decodes them
        depends_on["blocks"] = device
    if settings.quantize == "int4" or formats.intersection(WIDENED_FORMATS):
        depends_on["rounding"] = str(ROUNDING_REVISION)
    if uses_own_head:
        depends_on["mtp"] = "the model's own"
    if drafter:
        depends_on[settings.speculate] = drafter.fingerprint({}).hex()
    return model.fingerprint(depends_on | revisions(settings, model, drafter))


def revisions(settings: Settings, model: ModelSource, drafter: ModelSource | None) -> dict[str, str]:
    config = read_model_config(model)
    found = {"model": model.revisions() + family_revisions(config.family)}
    if drafter and settings.speculate == "eagle3":
        own = head_revisions(drafter.path, config, dummy=settings.load_format == "dummy")
        found["drafter"] = weight_file_revisions(drafter.path) + own + family_revisions("eagle3")
    elif drafter:
        found["drafter"] = drafter.revisions() + family_revisions(read_model_config(drafter).family)
    return {f"{part} revisions": ", ".join(names) for part, names in found.items() if names}
