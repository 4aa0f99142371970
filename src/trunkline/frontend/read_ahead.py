"""Has the engine compute finished replies in the form in which the next turn will send them."""

import contextlib
import json
import logging
import threading
from typing import NamedTuple

from trunkline.errors import TrunklineError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.generation import Choice, Generation
from trunkline.frontend.next_turn import prepare_next_turn
from trunkline.frontend.prepare import Preparer
from trunkline.messages import MAX_READ_AHEADS
from trunkline.scheduler.round_robin import RoundRobinQueue
from trunkline.text.calls import dump
from trunkline.text.chat import Message
from trunkline.text.reply import as_message

logger = logging.getLogger(__name__)

_MAX_CHOICES = 4  # at most one of them comes back, so more are not worth computing
_IDLE_SECONDS = 1.0  # before the thread ends, so that a busy server does not start one for each reply


class _FinishedReply(NamedTuple):
    generation: Generation
    choice: Choice
    parsed_arguments: bool


class ReadAhead:
    """Safe from any thread. Replies are checked on a thread that lives only while they keep coming."""

    def __init__(self, preparer: Preparer, dispatcher: EventDispatcher) -> None:
        self._preparer = preparer
        self._dispatcher = dispatcher
        self._changed = threading.Condition()
        self._pending = RoundRobinQueue[_FinishedReply](MAX_READ_AHEADS)
        self._working = False
        self._is_reading = False
        dispatcher.on_flush += [self.forget, preparer.forget]

    @property
    def busy(self) -> bool:
        """Whether any reply has yet to be checked."""
        with self._changed:
            return self._is_reading or bool(self._pending)

    def offer(self, generation: Generation, *, parsed_arguments: bool = False) -> None:
        """Takes a generation that has ended well, and returns at once.

        `parsed_arguments` says that the client gets a call's arguments as an object, without their spacing.
        """
        submit = generation.job.submit
        is_chat = isinstance(generation.request.prompt, Conversation)
        if not (is_chat and submit.use_cache and submit.choices <= _MAX_CHOICES):
            return
        # Even after an empty reply, a chat may be about to be cut.
        choices = [
            each for each in generation.choices if each.parts or (each.token_count and generation.job.whole)
        ]
        replies = [_FinishedReply(generation, choice, parsed_arguments) for choice in choices]
        with self._changed:
            if not replies or not self._dispatcher.epochs.is_current(generation):
                return
            for reply in replies:
                self._pending.add(generation.request.tenant, reply)
            self._changed.notify()
            if not self._working:
                threading.Thread(target=self._work, name="trunkline-read-ahead", daemon=True).start()
                self._working = True

    def forget(self, tenant: str) -> None:
        with self._changed:
            self._pending.by_tenant.pop(tenant, None)

    def _work(self) -> None:
        while reply := self._take():
            try:
                with contextlib.suppress(TrunklineError):  # the turn does not fit, or the engine has stopped
                    self._read(reply)
            except Exception:
                logger.exception("a reply could not be read ahead")
            del reply  # its text is not kept while waiting

    def _take(self) -> _FinishedReply | None:
        with self._changed:
            self._is_reading = False
            if not self._changed.wait_for(lambda: self._pending, _IDLE_SECONDS):
                self._working = False
                return None
            self._is_reading = True
            return self._pending.take()

    def _read(self, reply: _FinishedReply) -> None:
        generation, choice, _ = reply
        job, output = generation.job, choice.all_tokens
        ran_on = choice.finish_reason != "length" and output[-1] not in job.submit.sampling.stop_tokens
        try:
            turns = prepare_next_turn(self._preparer, job, _as_sent_back(reply), output, ran_on=ran_on)
        finally:
            if not self._dispatcher.epochs.is_current(generation):  # the tokenizer has cached its text again
                self._preparer.forget(generation.request.tenant)
        for turn in turns:
            self._dispatcher.read_ahead(generation, turn)


def _as_sent_back(reply: _FinishedReply) -> Message:
    message = as_message(reply.choice.parts)
    if reply.parsed_arguments and (calls := message.get("tool_calls")):
        return {
            **message,
            "tool_calls": [call._replace(arguments=dump(json.loads(call.arguments))) for call in calls],
        }
    return message
