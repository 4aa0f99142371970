"""Starts an engine with its tokenizer, and computes the pins that it is to start with."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError, StartupError
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.fields import OBJECT
from trunkline.frontend.prepare import PreparedRequest, Preparer
from trunkline.frontend.read_ahead import ReadAhead
from trunkline.frontend.request import Prefix, Request, naming, read_prefix
from trunkline.frontend.sampling import read_sampling_defaults
from trunkline.messages import EngineInfo
from trunkline.settings import Settings
from trunkline.sources.files import MAX_FILE_BYTES, read_text
from trunkline.sources.opening import open_source
from trunkline.text.template import load_template
from trunkline.text.tokenizer import Tokenizer, load_tokenizer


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

    def prepare_each(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        """For prompts that a caller sent together."""
        for request in requests:
            with naming(request.item, request.prompt_field):
                job = self.preparer.prepare(request)
            if len(requests) > 1:
                job = replace(job, submit=replace(job.submit, batch_size=len(requests)))
            yield job


def start_frontend(settings: Settings, engine: EngineClient) -> Frontend:
    """The caller starts `engine` as early as it can, to import torch meanwhile. An error here closes it."""
    try:
        prefixes = _read_pin_files(settings.pin)
        # The engine downloads safetensors weights, once it has accepted the config.
        source = open_source(settings.model, settings.tokenizer)
        template = load_template(source, settings.chat_template)
        sampling_defaults = read_sampling_defaults(source)
        source.tokenizer_json()  # a GGUF file's is rebuilt now, so that the engine gets it ready-made
        engine.load(settings, source)
        tokenizer = load_tokenizer(source, required=settings.load_format != "dummy")  # up to a second
        info = engine.wait_until_ready()
        preparer = Preparer(tokenizer, template, info, sampling_defaults)
        dispatcher = EventDispatcher(engine.send, tokenizer)
        frontend = Frontend(
            settings, engine, info, tokenizer, preparer, dispatcher, ReadAhead(preparer, dispatcher)
        )
        for path, prefix in prefixes.items():
            with _naming_pin_file(path):
                for tenant in settings.tenants():
                    _pin_now(frontend, prefix, tenant)
    except BaseException:
        engine.close()
        raise
    return frontend


def read_pin_file(path: Path) -> Prefix:
    text = read_text(path, MAX_FILE_BYTES)
    with _naming_pin_file(path):
        if path.suffix.lower() == ".json":
            return read_prefix({"name": path.stem, **OBJECT.check(json.loads(text), "")})
        if not text.strip():
            raise ValueError("the file is empty")
        end = len(text.rstrip())
        content = text[:end] + text[end:].partition("\n")[0]  # without the blank lines at its end
        return read_prefix({"name": path.stem, "messages": [{"role": "system", "content": content}]})


def _read_pin_files(paths: tuple[Path, ...]) -> dict[Path, Prefix]:
    prefixes = {path: read_pin_file(path) for path in paths}
    path_by_name: dict[str, Path] = {}
    for path, prefix in prefixes.items():
        if (other := path_by_name.setdefault(prefix.name, path)) != path:
            raise StartupError(f"--pin {path} and --pin {other} would both be named {prefix.name!r}")
    return prefixes


def _pin_now(frontend: Frontend, prefix: Prefix, tenant: str) -> None:
    job = frontend.preparer.prepare_pin(prefix, tenant, stored=False)  # it lasts as long as its flag
    generation = frontend.dispatcher.submit(job, lambda *_: None)
    while not generation.ended:
        frontend.dispatcher.dispatch(frontend.engine.receive())
    if generation.error is not None:
        raise generation.error


@contextmanager
def _naming_pin_file(path: Path) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise StartupError(f"--pin {path} is not JSON: {error}") from None
    except (ValueError, RecursionError, EngineError) as error:
        raise StartupError(f"--pin {path}: {error}") from None
