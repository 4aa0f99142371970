"""Flushes and unpins that reach every model of the server, loaded or not."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TypeVar

from trunkline.frontend.prepare import new_request_id
from trunkline.messages import Pins, Unpin
from trunkline.records import NamedPin, first_of_each_name, key_of_pin
from trunkline.server.models.served import ServedModels

_T = TypeVar("_T")


async def flush_everywhere(models: ServedModels, tenant: str) -> None:
    async with models.every_engine() as engines:
        for model in models.language_models:
            if not model.is_running:
                model.journals[tenant].erase_text()
        await _all_answers(engine.dispatcher.flush(tenant) for engine in engines)


async def unpin_everywhere(models: ServedModels, tenant: str, name: str | None) -> list[NamedPin]:
    """Returns one removed pin of each name. A `name` of None stands for all."""
    async with models.every_engine() as engines:
        answers = await _all_answers(
            engine.dispatcher.ask(Unpin(new_request_id(), tenant, name, all_models=True), Pins)
            for engine in engines
        )
        removed = [pin for answer in answers for pin in answer.pins]
        for model in models.language_models:
            if not model.is_running:
                remembered = [pin for pin in model.pins.of(tenant) if name in (None, pin.name)]
                model.pins.update((key_of_pin(pin), None) for pin in remembered)
                removed += remembered
    return first_of_each_name(removed)


async def _all_answers(questions: Iterable[Future[_T]]) -> list[_T]:
    """Raises a failure only once every engine has answered, since no model may start or stop before then."""
    answers = [asyncio.wrap_future(question) for question in questions]
    await asyncio.gather(*answers, return_exceptions=True)
    return [answer.result() for answer in answers]
