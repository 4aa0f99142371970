"""A front end without an engine."""

from tests.text.vocabulary import TEMPLATE, save_byte_tokenizer
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.frontend.prepare import Preparer
from trunkline.messages import EngineInfo
from trunkline.records import key_of_pin
from trunkline.server.openai.routes import read_chat
from trunkline.sources.folder import FolderSource
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer


def say(role, content, **extra):
    return {"role": role, "content": content, **extra}


def tool(name, description=""):
    return {"type": "function", "function": {"name": name, "description": description}}


def calling(*ids):
    calls = [{"id": each, "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return say("assistant", "", tool_calls=calls)


class Front:
    def __init__(
        self, folder, template=TEMPLATE, context=2**17, directory=None, truncation="disabled", **info
    ):
        if template:
            save_byte_tokenizer(folder, template=template, merges=[("e", "s"), ("Ċ", "Ċ")])
        source = FolderSource(folder)
        self.tokenizer = load_tokenizer(source, required=True)
        self.directory = directory or PinDirectory()
        info = EngineInfo("", "", info.pop("cache_tokens", 2**20), 0, 16, context, 320, frozenset(), **info)
        template = load_template(source, None)
        self.preparer = Preparer(self.tokenizer, template, info, None, self.directory, truncation)

    def pin(self, name="manual", tenant="", **body):
        submit = self.preparer.prepare_pin(read_prefix({"name": name, **body}), tenant).submit
        return self.add(submit.pins[0].named_pin(submit.namespace, submit.prompt))

    def add(self, pin):
        self.directory.update([(key_of_pin(pin), pin)])
        return pin

    def prepare(self, messages=None, read=read_chat, tenant="", **body):
        _, (request,) = read({"messages": messages, **body} if messages else body, tenant)
        return self.preparer.prepare(request)

    def tokens(self, messages=None, **body):
        return self.prepare(messages, **body).submit.prompt
