"""Tries every chat template in a folder, such as llama.cpp's `models/templates`, and names those that fail.

    python scripts/check_templates.py FOLDER

No model runs. What a template writes for a turn stands for what its model would write, over a vocabulary of
bytes and the template's own markers.
"""

import json
import re
import sys
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trunkline.errors import RequestError, TrunklineError
from trunkline.frontend.generation import Choice
from trunkline.frontend.pins.abridging import GAP
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.frontend.prepare import PreparedRequest, Preparer
from trunkline.messages import EngineInfo, Generated
from trunkline.records import common_length
from trunkline.runner.matching import Matchers, load_vocabulary
from trunkline.server.openai.routes import read_chat
from trunkline.sources.folder import FolderSource
from trunkline.text.calls import ToolCall, dump
from trunkline.text.chat import Chat
from trunkline.text.formats.table import CALL_FORMATS
from trunkline.text.formats.writing import write_calls
from trunkline.text.markup import Markup
from trunkline.text.reply import as_message
from trunkline.text.template import load_template
from trunkline.text.templating.renderer import Renderer
from trunkline.text.tokenizer import load_tokenizer

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MARKER = re.compile(
    r"<[|\uff5c][^\s<>'{}]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|\uff5cDSML\uff5c"
    r"|</?(?:\w+:)?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
PROPERTIES: dict[str, dict[str, Any]] = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "zip": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "owner": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "id": {"type": "number"}},
        "additionalProperties": {"type": "string"},
    },
}
PARAMETERS = {
    "type": "object",
    "properties": {key: {**schema, "description": key} for key, schema in PROPERTIES.items()},
    "required": ["path"],
}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "save", "description": "Saves.", "parameters": PARAMETERS}}
]
ARGUMENTS = [
    {"path": "a.txt", "zip": "90210", "count": 3, "force": True, "tags": ["x", "7"], "owner": {"id": 1.5}},
    {"path": "b.txt", "text": "  two\nlines, (a) <b> {c} [d]"},
]
QUOTED = {"path": "c.txt", "text": 'say "hi", it\'s <parameter>x</parameter>\n<more/> </tool_call> é'}
THOUGHT = "I should save it."
USER = {"role": "user", "content": "Save it."}


class MismatchError(Exception):
    pass


class NothingToCheckError(Exception):
    pass


def expect(found: Any, wanted: Any) -> None:
    if found != wanted:
        raise MismatchError(f"{found!r} for {wanted!r}"[:300])


def calling(arguments: list[Any], turn: int = 0, **fields: Any) -> dict[str, Any]:
    calls = [
        {"id": f"call{turn}000{index}", "type": "function", "function": {"name": "save", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def results_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": "Saved."} for call in message["tool_calls"]
    ]


def as_sent(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {**call, "function": {**call["function"], "arguments": dump(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def say(role: str, word: str) -> dict[str, Any]:
    return {"role": role, "content": f"word-{word}"}


class Trial:
    def __init__(self, path: Path, folder: Path) -> None:
        source = path.read_text(encoding="utf-8-sig")
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        vocabulary = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
        vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        vocabulary.decoder = decoders.ByteLevel()
        markers = {each for found in MARKER.findall(source) for each in (found, found.replace("</", "<"))}
        vocabulary.add_special_tokens([*SPECIAL.values(), *sorted(markers)])
        vocabulary.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({**SPECIAL, "chat_template": source}))
        self.eos, size = vocabulary.get_vocab()[SPECIAL["eos_token"]], vocabulary.get_vocab_size()
        self.info = EngineInfo("", "", 2**20, 0, 16, 2**20, vocab_size=size, eos_tokens=frozenset({self.eos}))
        self.folder, self.tokenizer = folder, load_tokenizer(FolderSource(folder), required=True)
        self.template = load_template(FolderSource(folder), None)
        self.pins = PinDirectory()
        self.preparer = Preparer(self.tokenizer, self.template, self.info, pins=self.pins)
        self.renderer = Renderer(source, SPECIAL, Markup({}))

    @property
    def format_name(self) -> str:
        def key(form: Any) -> Any:
            heads = sorted("".join("".join(head).split()) for head in (form.head, *form.other_heads))
            return "".join("".join(form.opening).split()), heads

        return next(
            name for name, form in CALL_FORMATS.items() if key(form) == key(self.template.probed.calls)
        )

    def prepare(self, messages: list[Any], **body: Any) -> PreparedRequest:
        body = {"messages": list(map(as_sent, messages)), "tools": TOOLS, "enable_thinking": True, **body}
        _, (request,) = read_chat(body, "")
        return self.preparer.prepare(request)

    def encode(self, text: str) -> "array[int]":
        return self.tokenizer.encode(text, add_special_tokens=False)

    def own_rendering(self, messages: list[Any], *, goes_on: bool) -> str:
        """The template's, with no help of ours. Empty if it refuses."""
        variables = {"enable_thinking": True, "thinking": True}
        try:
            return self.renderer.render(Chat(messages, variables, goes_on, tools=TOOLS))
        except RequestError:
            return ""

    def written_calls(self, job: PreparedRequest, arguments: list[Any]) -> tuple[str, bool]:
        """Also says whether the template has written them."""
        form = job.syntax.calls
        assert form is not None
        message = calling(arguments)
        text = self.own_rendering([USER, message], goes_on=False).rpartition(USER["content"])[2]
        first, last = [*form.opening, *form.head][0], ["}", *form.tail, *form.closing][-1].strip()
        start = text.find(first.rstrip().replace("{name}", "save").partition("{i")[0])
        if start >= 0 and arguments[0]["path"] in text and last in text:
            final_value = text.rindex(arguments[-1]["path"])
            end = (
                text.rindex(last)
                if len(last) == 1 or last in str(arguments)
                else text.index(last, final_value)
            )
            written = text[start : end + len(last)]
            return re.sub(r', "id": "call\d+"', "", written), True  # models leave that out
        calls = [
            ToolCall(call["id"], "save", dump(call["function"]["arguments"]))
            for call in message["tool_calls"]
        ]
        return write_calls(calls, form), False

    def reply(self, job: PreparedRequest, answer: str) -> "array[int]":
        form, start = job.syntax.reasoning, job.syntax.start
        if form and start in ("open", "reasoning"):
            answer = form.opener * (start == "open") + THOUGHT + form.closer + form.next_message + answer
        return self.encode(answer) + array("i", [self.eos])

    def parse(self, job: PreparedRequest, tokens: "array[int]") -> dict[str, Any]:
        choice = Choice(self.tokenizer, job)
        choice.add(Generated(0, 0, tokens.tolist(), None, "stop"))
        return as_message(choice.parts)

    def arguments_for(self, job: PreparedRequest) -> list[Any]:
        return ARGUMENTS[:1] if job.syntax.calls and job.syntax.calls.between is None else ARGUMENTS

    def check_chat(self) -> None:
        self.prepare([USER], tools=[])

    def check_calls(self) -> None:
        """A call that the template writes parses back to itself."""
        job = self.prepare([USER])
        for arguments in (self.arguments_for(job), [QUOTED]):
            message = self.parse(job, self.reply(job, self.written_calls(job, arguments)[0]))
            expect(message["content"], "")
            expect([json.loads(call.arguments) for call in message["tool_calls"]], arguments)

    def check_reasoning(self) -> None:
        """Reasoning that the template writes is set apart from its answer."""
        answer = {"role": "assistant", "content": "Done.", "reasoning_content": THOUGHT}
        job, prompt = self.prepare([USER]), self.own_rendering([USER], goes_on=True)
        whole = self.own_rendering([USER, answer], goes_on=False)
        if not (THOUGHT in whole and whole.startswith(prompt)):
            raise NothingToCheckError
        tokens = self.encode(whole[len(prompt) : whole.rindex("Done.")] + "Done.")
        expect(self.parse(job, tokens + array("i", [self.eos])), answer)

    def check_grammar(self) -> None:
        """The grammar allows the call, whether it is required or strict."""
        strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
        vocabulary = load_vocabulary(FolderSource(self.folder), self.info.vocab_size, self.info.eos_tokens)
        for body in ({"tool_choice": "required"}, {"tools": strict}):
            job = self.prepare([USER], **body)
            arguments = self.arguments_for(job)
            tokens = self.reply(job, self.written_calls(job, arguments)[0])
            matchers = Matchers(vocabulary, self.info.vocab_size, job.submit.sampling)
            for place, token in enumerate(tokens):
                if not np.unpackbits(np.frombuffer(matchers.mask_after(0, tokens[:place]), np.uint8))[token]:
                    raise MismatchError(f"forbidden: {self.tokenizer.decode(tokens[: place + 1])[-60:]!r}")
            expect([json.loads(call.arguments) for call in self.parse(job, tokens)["tool_calls"]], arguments)

    def check_loop(self) -> None:
        """Each of five turns keeps of the last all that the template itself keeps, and shows the result."""
        messages: list[Any] = [{"role": "system", "content": "Be brief."}, USER]
        for turn in range(5):
            job = self.prepare(messages)
            reply = self.reply(job, self.written_calls(job, ARGUMENTS[:1])[0])
            parsed = self.parse(job, reply)
            thought = {key: parsed[key] for key in parsed.keys() & {"reasoning_content"}}
            message = calling([json.loads(call.arguments) for call in parsed["tool_calls"]], turn, **thought)
            later = [*messages, message, *results_of(message)]
            written, following = job.submit.prompt + reply[:-1], self.prepare(later).submit.prompt
            expect(self.tokenizer.decode(following).count("Saved."), turn + 1)
            own, own_following = (
                self.encode(self.own_rendering(each, goes_on=True)) for each in (messages, later)
            )
            own += reply[:-1]
            lost, own_lost = (
                written[common_length(written, following) :],
                own[common_length(own, own_following) :],
            )
            if len(lost) > len(own_lost):
                raise MismatchError(f"turn {turn + 1} loses {self.tokenizer.decode(lost)[:80]!r}")
            messages = later

    def check_histories(self) -> None:
        """Any order of turns is shown whole."""

        call = calling(ARGUMENTS, content="", reasoning_content=THOUGHT)
        first, second = ({**result, "content": f"word-{n}"} for n, result in enumerate(results_of(call)))
        user, answer, later = say("user", "a"), say("assistant", "b"), say("user", "c")
        for messages in (
            [answer, later],
            [say("system", "s")],
            [user, call, later],
            [user, call, second, later],
            [user, {**call, "content": "Saving."}, second, first],
            [user, call, first, say("system", "s"), second, answer, later],
            [first, later],
            [user, answer, first],
            [call, first, second],
            [user, {**answer, "content": ""}, later],
            [user, later, answer, say("assistant", "d"), say("system", "s"), say("user", "e")],
            [user, calling([None, [1], "cut"]), first, second],
        ):
            for tools in (TOOLS, [{"type": "function", "function": {"name": "save"}}], []):
                text = self.tokenizer.decode(self.prepare(messages, tools=tools).submit.prompt)
                words = [each["content"] for each in messages if each["content"].startswith("word")]
                expect([word for word in words if word in text], words)

    def check_pins(self) -> None:
        """A question that names a pin has the whole chat's tokens, and is rendered without the document."""
        opening = [say("system", "A long manual. " * 200 + "/no_think" + " It goes on." * 200)]
        submit = self.preparer.prepare_pin(read_prefix({"name": "a", "messages": opening}), "").submit
        self.pins.update([(("", "a"), submit.pins[0].named_pin(submit.namespace, submit.prompt))])
        bodies: list[dict[str, Any]] = [{}, *({"tools": [], "enable_thinking": on} for on in (None, False))]
        for messages in ([USER], [say("system", "s"), USER], [USER, say("assistant", "b"), USER]):
            for body in bodies:
                named, whole = (
                    self.prepare(messages, prefix="a", **body),
                    self.prepare(opening + messages, **body),
                )
                expect(named.submit.prompt == whole.submit.prompt, True)
        plain = self.prepare([USER], prefix="a", tools=[], enable_thinking=None).request
        if GAP not in self.preparer.encoder.encode(plain, self.info.max_model_len).rendered:
            print("    a pin that holds /no_think is rendered whole for each question")


def main(folder: Path) -> None:
    checks: dict[str, Callable[[Trial], None]] = {
        "calls": Trial.check_calls,
        "reasoning": Trial.check_reasoning,
        "grammar": Trial.check_grammar,
        "loop": Trial.check_loop,
        "histories": Trial.check_histories,
        "pins": Trial.check_pins,
    }
    counts: Counter[str] = Counter()
    for path in sorted(folder.glob("*.jinja")):
        counts["templates"] += 1
        with tempfile.TemporaryDirectory() as scratch:
            try:
                trial = Trial(path, Path(scratch))
                trial.check_chat()
            except TrunklineError as error:
                print(f"{path.stem}: takes no plain chat: {error}")
                continue
            counts["take a chat"] += 1
            job = trial.prepare([USER])
            writes_calls = trial.written_calls(job, ARGUMENTS[:1])[1]
            counts["write calls in a format that we know"] += writes_calls
            reasoning = job.syntax.reasoning.opener.strip() if job.syntax.reasoning else "no reasoning"
            print(
                f"{path.stem}: {trial.format_name}{'' if writes_calls else ' (written by us)'}, {reasoning}"
            )
            for name, check in checks.items():
                try:
                    check(trial)
                    counts[f"pass {name}"] += 1
                except NothingToCheckError:
                    counts[f"have no {name} to check"] += 1
                except (TrunklineError, MismatchError, KeyError) as error:
                    print(f"    FAILS {name}: {error!r}")
    print(*(f"{count:4} {name}" for name, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
