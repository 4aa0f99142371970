"""Starts an engine with its tokenizer, and computes the pins that it is to start with."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trunkline.engine.client import EngineClient
from trunkline.engine.launch import Launch
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.pins.files import naming_pin_file, read_pin_files
from trunkline.frontend.pins.prefix import Prefix
from trunkline.frontend.prepare import PreparedRequest, Preparer
from trunkline.frontend.read_ahead import ReadAhead
from trunkline.frontend.request import Request, naming
from trunkline.frontend.sampling import read_sampling_defaults
from trunkline.logs.setup import log_as_library
from trunkline.messages import EngineInfo
from trunkline.records import MemoryShare, NamedPin
from trunkline.settings import Settings
from trunkline.sources.opening import open_source
from trunkline.sources.source import ModelSource
from trunkline.text.template import load_template
from trunkline.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frontend:
    """A running engine. Its owner feeds `engine.receive()` to `dispatcher.dispatch`, and closes it."""

    settings: Settings
    engine: EngineClient
    info: EngineInfo
    tokenizer: Tokenizer
    preparer: Preparer
    dispatcher: EventDispatcher
    read_ahead: ReadAhead
    source: ModelSource
    flag_pins: list[NamedPin]  # those of `--pin`

    def prepare(self, request: Request, *, batch_size: int = 1) -> PreparedRequest:
        """`batch_size` counts the prompts that its caller sent together."""
        with naming(request.item, request.prompt_field):
            job = self.preparer.prepare(request)
        return replace(job, submit=replace(job.submit, batch_size=batch_size)) if batch_size > 1 else job

    def prepare_each(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        return (self.prepare(request, batch_size=len(requests)) for request in requests)

    def detokenize(self, tokens: Sequence[int], field: str, *, skip_special_tokens: bool) -> str:
        self.preparer.encoder.check_vocabulary(tokens, field)
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self.tokenizer.special_tokens]
        return self.tokenizer.decode(tokens)


def start_frontend(
    settings: Settings,
    engine: EngineClient,
    share: MemoryShare | None = None,
    carried_pins: Sequence[NamedPin] = (),
) -> Frontend:
    """The caller starts `engine` as early as it can, to import torch meanwhile. An error here closes it."""
    try:
        log_as_library(settings)
        prefixes = read_pin_files(settings.pin)
        # The engine downloads safetensors weights, once it has accepted the config.
        source = open_source(settings.model, settings.tokenizer, revision=settings.revision)
        template = load_template(source, settings.chat_template)
        sampling_defaults = read_sampling_defaults(source)
        source.tokenizer_json()  # a GGUF file's is rebuilt now, so that the engine gets it ready-made
        engine.load(Launch(settings, source, share or MemoryShare(settings.most_loaded_models), carried_pins))
        tokenizer = load_tokenizer(source, required=settings.load_format != "dummy")  # up to a second
        info = engine.wait_until_ready()
        dispatcher = EventDispatcher(engine.send, tokenizer)
        dispatcher.dispatch(engine.receive())  # the first report has the stored pins
        preparer = Preparer(
            tokenizer, template, info, sampling_defaults, dispatcher.pins, settings.truncation
        )
        frontend = Frontend(
            settings,
            engine,
            info,
            tokenizer,
            preparer,
            dispatcher,
            ReadAhead(preparer, dispatcher),
            source,
            [],
        )
        for path, prefix in prefixes.items():
            logger.info("pinning %s", path)
            with naming_pin_file(path):
                for tenant in settings.tenants():
                    _pin_now(frontend, prefix, tenant)
    except BaseException:
        engine.close()
        raise
    return frontend


def _pin_now(frontend: Frontend, prefix: Prefix, tenant: str) -> None:
    # It lasts as long as its flag, unless it is to be kept on disk.
    job = frontend.preparer.prepare_pin(prefix, tenant, stored=prefix.keep == "disk")
    generation = frontend.dispatcher.submit(job, lambda *_: None)
    while not generation.ended:
        frontend.dispatcher.dispatch(frontend.engine.receive())
    if generation.error is not None:
        raise generation.error
    frontend.flag_pins.append(frontend.dispatcher.pins.find(tenant, prefix.name).pin)
