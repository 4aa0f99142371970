"""Loads the drafter that the settings ask for. `fetch_models` has checked that it fits the model."""

from pathlib import Path

from trunkline.models.families.table import MULTI_TOKEN_HEADS, with_standard_names
from trunkline.models.multi_token import head_name
from trunkline.models.weights import DummyWeights
from trunkline.plan import MAX_DRAFTED, DraftNeeds, DraftSlots
from trunkline.runner.loading import (
    allocate_cache,
    layer_loader,
    load_model,
    read_model_config,
    stored_weights,
)
from trunkline.runner.runner import Runner
from trunkline.settings import Settings
from trunkline.sources.source import ModelSource
from trunkline.speculation import costs
from trunkline.speculation.draft_model import DraftModel
from trunkline.speculation.head import EagleHead
from trunkline.speculation.head_config import read_head_config
from trunkline.speculation.head_drafter import HeadDrafter
from trunkline.speculation.head_weights import HeadWeights
from trunkline.speculation.interface import Drafter
from trunkline.speculation.lookup import RECALLED_TOKENS, Lookup
from trunkline.speculation.mtp import MultiTokenHead, missing_head
from trunkline.speculation.sizing import AdaptiveSizer, FixedSizer
from trunkline.speculation.speculator import Speculator

_DEFAULT_DEPTH = {"lookup": 15, "draft": 8, "eagle3": 6, "mtp": 4}  # unless flags give it
_MAX_TREE_TOKENS = 31


def draft_needs(settings: Settings) -> DraftNeeds:
    depth, draft_tokens = _draft_size(settings)
    grown = (depth - 1) * (settings.draft_topk or 1)  # a tree is grown wider than it is verified
    return DraftNeeds(
        depth, max(draft_tokens, grown), RECALLED_TOKENS if settings.speculate == "lookup" else 0
    )


def load_speculator(
    settings: Settings, runner: Runner, model: ModelSource, draft: ModelSource | None
) -> Speculator:
    """Allocates the runner's cache too, with room in every slot for the drafter's KV."""
    drafter: Drafter = Lookup()
    branches = settings.draft_topk or 1
    if settings.speculate == "mtp":
        drafter = HeadDrafter(_load_own_head(settings, runner, model), runner, branches)
    elif draft and settings.speculate == "eagle3":
        drafter = HeadDrafter(_load_eagle(settings, runner, draft.path), runner, branches)
    elif draft:
        drafter = DraftModel(load_model(settings, draft, read_model_config(draft), runner.kernels), runner)
    runner.reserve_for_drafter(drafter.pool_shapes, drafter.aux_layers, MAX_DRAFTED)
    allocate_cache(settings, runner)
    drafter.bind(runner.pools[len(runner.pools) - len(drafter.pool_shapes) :])
    _, draft_tokens = _draft_size(settings)
    fixed = Speculator(runner, drafter, FixedSizer(draft_tokens))
    _warm_up(fixed, draft_needs(settings))
    if settings.draft_steps or settings.draft_tokens:
        return fixed
    return Speculator(runner, drafter, AdaptiveSizer(draft_tokens, costs.measure(runner)))


def _warm_up(speculator: Speculator, needs: DraftNeeds) -> None:
    """Compiles and loads the drafter's kernels before any request waits for them."""
    prompt = costs.trial_span(speculator.runner, 0, 20)
    decoding = costs.trial_span(speculator.runner, prompt.end, 1)
    decoding.draft_slots = DraftSlots([0] * needs.slots, [0.0] * needs.depth)
    for span in (prompt, decoding):
        speculator.launch([span])


def _draft_size(settings: Settings) -> tuple[int, int]:
    """A draft's greatest depth, and the most draft tokens to verify."""
    branches, draft_tokens = settings.draft_topk or 1, settings.draft_tokens and settings.draft_tokens - 1
    deepest = _DEFAULT_DEPTH[settings.speculate]
    depth = settings.draft_steps or (draft_tokens if draft_tokens and branches == 1 else deepest)
    draft_tokens = draft_tokens or (depth if branches == 1 else min(depth * branches, _MAX_TREE_TOKENS))
    return min(depth, draft_tokens), draft_tokens


def _load_eagle(settings: Settings, runner: Runner, folder: Path) -> EagleHead:
    config = read_head_config(folder, runner.model.config)
    if settings.load_format == "dummy":
        load = layer_loader(settings, config.layer, DummyWeights(runner.kernels.device), runner.kernels)
        head = EagleHead(config, load, runner.model, list(range(config.scored_tokens)))
    else:
        weights = HeadWeights(folder)
        load = layer_loader(settings, config.layer, weights, runner.kernels)
        head = EagleHead(config, load, runner.model, weights.vocabulary(config))
        weights.refuse_unread()
    return head


def _load_own_head(settings: Settings, runner: Runner, source: ModelSource) -> MultiTokenHead:
    config, kernels, is_dummy = runner.model.config, runner.kernels, settings.load_format == "dummy"
    weights = DummyWeights(kernels.device) if is_dummy else stored_weights(source, config, with_head=True)
    load = with_standard_names(layer_loader(settings, config, weights, kernels))
    if not is_dummy and f"{head_name(config)}.eh_proj.weight" not in load.weights:
        raise missing_head(settings.model)
    return MultiTokenHead(MULTI_TOKEN_HEADS[config.family](load), runner.model)
