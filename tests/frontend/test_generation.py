import json

from tests.runner.test_grammar import INFO, Rig
from tests.text.families import NOTE, TEMPLATES
from tests.text.vocabulary import EOS, save_sentencepiece_tokenizer
from trunkline.frontend.generation import Choice
from trunkline.frontend.prepare import Preparer
from trunkline.messages import Generated
from trunkline.server.openai.routes import read_chat, read_completion
from trunkline.sources.folder import FolderSource
from trunkline.text.reply import merge
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer


def parts_of(tokenizer, job, text):
    choice = Choice(tokenizer, job)
    choice.add(Generated(0, 0, [*tokenizer.encode(text, add_special_tokens=False), EOS], None, "stop"))
    return [part.text for part in merge(choice.parts)]


def test_a_sentencepiece_reply_has_a_leading_space_only_where_it_continues_a_text(tmp_path):
    save_sentencepiece_tokenizer(tmp_path)
    tokenizer = load_tokenizer(FolderSource(tmp_path), required=True)
    preparer = Preparer(tokenizer, load_template(FolderSource(tmp_path), None), INFO)

    def reply(read, **body):
        return parts_of(tokenizer, preparer.prepare(read(body, "")[1][0]), "hi hi")

    assert reply(read_chat, messages=[{"role": "user", "content": "hi"}]) == ["hi hi"]
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hi"}]
    assert reply(read_chat, messages=begun, continue_final_message=True) == [" hi hi"]
    assert reply(read_completion, prompt="hi") == [" hi hi"]


def test_a_special_token_is_hidden_in_text_but_kept_in_an_argument(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["xml"], tools=[{"function": NOTE}])
    text, arguments = parts_of(rig.tokenizer, rig.job, "a<|turn|>b" + rig.write("note", text="<|turn|>c"))
    assert (text, json.loads(arguments)) == ("ab", {"text": "<|turn|>c"})
