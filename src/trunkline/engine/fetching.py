"""Gets the model and its drafter. Whatever their configs can refuse is refused before any weight arrives."""

from pathlib import Path

from trunkline.errors import StartupError
from trunkline.models.families.table import check_without_weights
from trunkline.runner.loading import read_model_config
from trunkline.settings import Settings
from trunkline.sources.config import check_context
from trunkline.sources.hub import download_weights, locate_model, missing_weights, read_json
from trunkline.speculation.head_config import is_head, read_head_config
from trunkline.speculation.loading import read_small_config


def fetch_models(settings: Settings, folder: Path) -> Path | None:
    """`folder` is the model's, from `locate_model` without weights. Returns the drafter's, if it has one."""
    if is_head(read_json(folder / "config.json")):
        raise StartupError(
            f"{settings.model} is an EAGLE-3 head: name it with --draft-model, beside its model"
        )
    config = read_model_config(folder)
    check_context(config, settings.max_model_len)
    sources, drafts_from = [(settings.model, folder, config, False)], None
    if settings.draft_model:
        drafts_from = locate_model(settings.draft_model, weights=False)
        if eagle := settings.speculate == "eagle3":
            draft_config = read_head_config(drafts_from, config).layer
        else:
            draft_config = read_small_config(settings, config, folder, drafts_from)
        sources.append((settings.draft_model, drafts_from, draft_config, eagle))
    if settings.load_format == "dummy":
        return drafts_from
    downloads = [
        (name, place, missing_weights(name, place, pickles=head)) for name, place, _, head in sources
    ]
    if any(files for *_, files in downloads):  # otherwise loading finds the same, as soon
        for _, _, each, _ in sources:
            check_without_weights(each)
    for download in downloads:
        download_weights(*download)
    return drafts_from
