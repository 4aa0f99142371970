"""Works out how a chat's next turn will begin, and which of that the engine has yet to compute."""

from dataclasses import replace

from trunkline.frontend.chat.conversation import CacheMark, Conversation
from trunkline.frontend.prepare import PreparedRequest, Preparer
from trunkline.frontend.request import Request
from trunkline.messages import ReadAheadRequest
from trunkline.records import PIN_CLOSING_TOKENS, Tokens, common_length
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.template import likely_sequel

_CHECKPOINTS_IN_USE = 4  # two for each version of a history


def prepare_next_turn(
    preparer: Preparer, job: PreparedRequest, reply: Message, output: Tokens, *, ran_on: bool
) -> list[ReadAheadRequest]:
    """Returns what to read ahead after a chat: nothing if the next turn hits anyway, or cannot fit.

    `ran_on` says that the engine may have generated past `output` before it was stopped.
    """
    request, sequel = job.whole or job.request, likely_sequel(reply)
    assert isinstance(request.prompt, Conversation)
    chat = _with_reply(request.prompt.chat, reply)
    chat = replace(
        chat, messages=[*chat.messages, *sequel], add_generation_prompt=True, continue_final_message=False
    )
    request, soon = replace(request, prompt=replace(request.prompt, chat=chat, marks=())), None
    if job.whole:
        request, _, _, soon = preparer.truncator.shorten(request)
    computed = job.submit.prompt + output[:-1]  # the last token has not been through the model
    turns = [_uncomputed(preparer, job, request, len(sequel), computed, ran_on)]
    if soon and (after_cut := _uncomputed(preparer, job, soon, len(sequel), computed, ran_on)):
        info = preparer.info
        both = info.max_model_len + len(after_cut.prompt) - after_cut.known
        both += _CHECKPOINTS_IN_USE * info.checkpoint_tokens
        if both <= info.cache_tokens + info.host_cache_tokens:  # or it would evict the history still in use
            turns.append(after_cut)
    return [turn for turn in turns if turn]


def _uncomputed(
    preparer: Preparer, job: PreparedRequest, request: Request, unknown: int, computed: Tokens, ran_on: bool
) -> ReadAheadRequest | None:
    """The last `unknown` messages of `request` only stand for those that the client will add."""
    encoder, context, conversation = preparer.encoder, preparer.info.max_model_len, request.prompt
    assert isinstance(conversation, Conversation)
    if not (messages := conversation.chat.messages[:-unknown]) or messages[-1]["role"] != "assistant":
        return None  # it is cut after the reply
    known = common_length(encoder.encode(request, context, with_positions=False).tokens, computed)
    can_rewind = not preparer.info.checkpoint_tokens  # otherwise only the final checkpoint can be used
    if known == len(computed) and (can_rewind or not ran_on):
        return None  # the usual case, at the cost of one rendering and tokenizing the reply
    last = messages[-1]
    text_end = ChatPosition(len(messages) - 1, len(last["content"]))
    is_plain = last["content"].strip() and not last.keys() & {"reasoning_content", "tool_calls"}
    marked = replace(conversation, marks=[CacheMark(text_end, None)] if is_plain else [])
    encoded = encoder.encode(replace(request, prompt=marked), context)
    ends = encoded.first_ends(len(messages))
    length = ends[-1].tokens if ends else 0
    is_cached = can_rewind and known >= encoded.lengths.get(text_end, length)
    if is_cached or not 0 < length < context:
        return None  # after a stop string, no more than the closing markup may be new
    known = min(known, length)
    pinned = max(0, min(known, request.pinned_tokens - PIN_CLOSING_TOKENS))
    submit, boundaries = job.submit, encoder.boundaries(ends)
    return ReadAheadRequest(
        encoded.tokens[:length], submit.namespace, submit.request_id, known, boundaries, pinned
    )


def _with_reply(chat: Chat, reply: Message) -> Chat:
    """Appends the reply. If it continued the final message, the client sends the two back as one."""
    if not chat.continue_final_message:
        return replace(chat, messages=[*chat.messages, reply])
    *earlier, begun = chat.messages
    keys = {"content", "reasoning_content"} & begun.keys() & reply.keys()
    joined = {key: begun[key] + reply[key] for key in keys}
    return replace(chat, messages=[*earlier, {**reply, **begun, **joined}])
