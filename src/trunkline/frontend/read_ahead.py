"""Has the engine compute finished replies in the form in which the next turn will send them."""

import contextlib
import json
import logging
import threading
from collections import deque
from typing import NamedTuple

from trunkline.errors import TrunklineError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.generation import Choice, Generation
from trunkline.frontend.prepare import Preparer
from trunkline.messages import MAX_READINGS
from trunkline.text.calls import dump
from trunkline.text.chat import Message
from trunkline.text.reply import as_message

logger = logging.getLogger(__name__)

_MAX_CHOICES = 4  # at most one of them comes back, so more are not worth reading
_LINGER_SECONDS = 1.0  # so that a busy event loop need not start a thread for each reply


class _Reply(NamedTuple):
    generation: Generation
    choice: Choice
    parsed_arguments: bool


class ReadAhead:
    """Safe from any thread. Replies are checked on its own, which lives only while they keep coming."""

    def __init__(self, preparer: Preparer, router: EventDispatcher) -> None:
        self._preparer = preparer
        self._router = router
        self._changed = threading.Condition()
        self._pending: dict[str, deque[_Reply]] = {}  # by tenant, the next to be served first
        self._working = False
        router.on_flush += [self.forget, preparer.forget]

    def offer(self, generation: Generation, *, parsed_arguments: bool = False) -> None:
        """Takes a generation that has ended well, and returns at once.

        `parsed_arguments` says that the client gets a call's arguments as an object, without their spacing.
        """
        submit = generation.job.submit
        is_chat = isinstance(generation.request.prompt, Conversation)
        if not (is_chat and submit.use_cache and submit.choices <= _MAX_CHOICES):
            return
        replies = [_Reply(generation, each, parsed_arguments) for each in generation.choices if each.parts]
        with self._changed:
            if not replies or self._router.was_flushed(generation):
                return
            self._pending.setdefault(generation.request.tenant, deque(maxlen=MAX_READINGS)).extend(replies)
            self._changed.notify()
            if not self._working:
                threading.Thread(target=self._work, name="trunkline-read-ahead", daemon=True).start()
                self._working = True

    def forget(self, tenant: str) -> None:
        """At a flush. The engine drops the readings that it has, and those that are on their way."""
        with self._changed:
            self._pending.pop(tenant, None)

    def _work(self) -> None:
        while reply := self._take():
            try:
                with contextlib.suppress(TrunklineError):  # the turn does not fit, or the engine has stopped
                    self._read(reply)
            except Exception:
                logger.exception("a reply could not be read ahead")
            del reply  # its text is not kept while waiting

    def _take(self) -> _Reply | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._pending, _LINGER_SECONDS):
                self._working = False
                return None
            tenant = next(iter(self._pending))
            line = self._pending.pop(tenant)
            reply = line.popleft()
            if line:
                self._pending[tenant] = line
            return reply

    def _read(self, reply: _Reply) -> None:
        generation, choice, _ = reply
        job, output = generation.job, choice.all_tokens
        ran_on = choice.finish_reason != "length" and output[-1] not in job.submit.sampling.stop_tokens
        try:
            reading = self._preparer.prepare_next_turn(job, _as_sent_back(reply), output, ran_on=ran_on)
        finally:
            flushed = self._router.was_flushed(generation)
            if flushed:  # meanwhile, and its text has been remembered again
                self._preparer.forget(generation.request.tenant)
        if reading and not flushed:
            self._router.read_ahead(reading)


def _as_sent_back(reply: _Reply) -> Message:
    message = as_message(reply.choice.parts)
    if reply.parsed_arguments and (calls := message.get("tool_calls")):
        return {
            **message,
            "tool_calls": [call._replace(arguments=dump(json.loads(call.arguments))) for call in calls],
        }
    return message
