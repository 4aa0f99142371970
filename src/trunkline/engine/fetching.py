"""Gets the model and its drafter. Whatever their configs can refuse is refused before any weight arrives."""

from multiprocessing.connection import Connection

from trunkline.errors import StartupError
from trunkline.logs.setup import log_as_engine
from trunkline.models.families.table import check_without_weights
from trunkline.runner.loading import read_model_config
from trunkline.settings import Settings
from trunkline.sources.config import ModelConfig, check_context
from trunkline.sources.folder import FolderSource
from trunkline.sources.kinds import check_generates
from trunkline.sources.opening import open_source
from trunkline.sources.shapes import FULL
from trunkline.sources.source import ModelSource
from trunkline.sources.vocabularies import check_borrowed_tokenizer, is_same_vocabulary
from trunkline.speculation.head_config import read_head_config
from trunkline.speculation.mtp import check_has_head


def fetch_models(settings: Settings, model: ModelSource) -> ModelSource | None:
    """Returns the drafter's source, if it has one."""
    if model.is_eagle_head():
        raise StartupError(
            f"{settings.model} is an EAGLE-3 head: name it with --draft-model, beside its model"
        )
    check_generates(settings.model, model.path)
    config = read_model_config(model)
    check_context(config, settings.max_model_len)
    check_borrowed_tokenizer(model, config.vocab_size)
    if settings.speculate == "mtp":
        check_has_head(settings.model, config)
    configs, drafter = {model: config}, None
    needs_weights = settings.load_format != "dummy"
    if settings.draft_model and settings.speculate == "eagle3":
        drafter = open_source(settings.draft_model, pickles=needs_weights)
        if not isinstance(drafter, FolderSource):
            raise StartupError(f"{settings.draft_model} is not an EAGLE-3 head: use --speculate draft")
        configs[drafter] = read_head_config(drafter.path, config).layer
    elif settings.draft_model:
        drafter = open_source(settings.draft_model)
        configs[drafter] = _read_draft_model_config(settings, config, model, drafter)
    missing = {source: source.missing_weights() for source in configs if needs_weights}
    if any(missing.values()):  # with nothing to download, loading finds the same faults just as soon
        for each in configs.values():
            check_without_weights(each)
        for source, names in missing.items():
            source.download(names)
    return drafter


def _read_draft_model_config(
    settings: Settings, target_config: ModelConfig, target: ModelSource, draft: ModelSource
) -> ModelConfig:
    """Refuses a `draft` model that cannot draft for `target`."""
    name, size = settings.draft_model, target_config.vocab_size
    if draft.is_eagle_head():
        raise StartupError(f"{name} is an EAGLE-3 head: use --speculate eagle3")
    config = read_model_config(draft)
    pieces = (target.tokenizer or target).spellings(), draft.spellings()
    # Models of one family pad one tokenizer's vocabulary to different sizes, so sizes are a last resort.
    is_same = is_same_vocabulary(*pieces) if all(pieces) else config.vocab_size == size
    if not is_same:
        remark = ", but not the same ones" if config.vocab_size == size else ""
        raise StartupError(
            f"the draft model {name} has another vocabulary: {config.vocab_size} tokens, "
            f"where {settings.model} has {size}{remark}"
        )
    if set(config.layer_types) != {FULL}:
        raise StartupError(
            f"the draft model {name} has recurrent or sliding-window layers; only the main model may"
        )
    if config.long_rope_after is not None:
        raise StartupError(f"the draft model {name} has longrope scaling; only the main model may")
    return config


def main(connection: Connection) -> None:
    """A server's extra model is downloaded by this process, while the others stay loaded."""
    settings, model = connection.recv()
    log_as_engine(settings)
    fetch_models(settings, model)
    connection.send(None)
