"""`truncation: "auto"`: chooses the shallowest cut at which a chat leaves room for its reply.

The choice depends on the request alone, so it is the same on every replica and after a restart.
"""

import contextlib
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from trunkline.errors import ContextError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.chat.cuts import Cut, count_opening_messages, list_cuts
from trunkline.frontend.encoding import EncodedPrompt, PromptEncoder
from trunkline.frontend.message_sizes import QUESTION, MessageSizer
from trunkline.frontend.request import Options, Request


class Shortened(NamedTuple):
    request: Request  # without the messages that are left out
    encoded: EncodedPrompt
    left_out: int = 0  # messages
    # The same at the next cut, if one or two more turns may reach it.
    soon: Request | None = None


class Truncator:
    """Any thread may use it."""

    def __init__(self, encoder: PromptEncoder, context: int) -> None:
        self.sizer = MessageSizer(encoder)
        self._encoder = encoder
        self._context = context

    def shorten(self, request: Request) -> Shortened:
        """If no cut is enough, returns the deepest, for the caller to refuse."""
        conversation, context = request.prompt, self._context
        assert isinstance(conversation, Conversation)
        messages = conversation.chat.messages
        first = count_opening_messages(conversation)
        room = max(4, context - self._count_kept(request, conversation, first))
        reply_tokens = _reply_tokens(request.options, room)
        # At each cut, half of the history goes and the other half is computed again: once more for each new
        # token. The reply's share is rounded, so that a change of `max_tokens` seldom moves the grid.
        spacing = (room - reply_tokens // (room // 4) * (room // 4)) // 2
        sizes = self.sizer.sizes(conversation.chat, first, request.cache_namespace)
        offsets = list(accumulate(sizes, initial=0))
        cuts = list_cuts(conversation, offsets, spacing)

        def cut_at(cut: Cut) -> Request:
            return replace(request, prompt=conversation.without(*cut)) if any(cut) else request

        for cut, deeper in pairwise(cuts):
            if offsets[-1] - sum(offsets[run.stop] - offsets[run.start] for run in cut) > 2 * room:
                continue  # the sizes are estimates, but not as far out as that
            with contextlib.suppress(ContextError):
                encoded = self._encoder.encode(shortened := cut_at(cut), context)
                if (slack := context - reply_tokens - len(encoded.tokens)) >= 0:
                    kept = range(max(run.stop for run in cut), len(messages))
                    longest = max((sizes[n] for n in kept if messages[n]["role"] != "assistant"), default=0)
                    soon = cut_at(deeper) if slack < max(spacing // 2, 2 * longest) else None
                    return Shortened(shortened, encoded, cut.count_messages(conversation), soon)
        shortened = cut_at(cuts[-1])
        return Shortened(
            shortened, self._encoder.encode(shortened, context), cuts[-1].count_messages(conversation)
        )

    def _count_kept(self, request: Request, conversation: Conversation, opening: int) -> int:
        """The tokens that no cut removes: any pin, the tools, the system prompt and the reply's header."""
        messages = [*conversation.chat.messages[:opening], QUESTION]
        chat = replace(conversation.chat, messages=messages, continue_final_message=False)
        bare = replace(request, prompt=Conversation(chat, pin=conversation.pin))
        return len(self._encoder.encode(bare, self._context, with_positions=False).tokens)


def _reply_tokens(options: Options, room: int) -> int:
    """What to keep free. Agents ask for more than a small context has, so the history keeps half."""
    return max(1, room // 8) if options.max_tokens is None else min(options.max_tokens, room // 2)
