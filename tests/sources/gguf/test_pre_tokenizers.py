import pytest
from tokenizers import Tokenizer, decoders

from tests.sources.gguf.vocabularies import PATH, byte_level
from trunkline.sources.gguf.vocabulary import tokenizer_json

TEXT = "I'M camelCase's 12345  e\u0301t 中文.py!\n\n/x "
# The words of TEXT, between bars.
WORDS = {
    "gpt-2": "I|'|M| camelCase|'s| 12345| | e|\u0301|t| 中文|.|py|!|\n|\n|/|x| ",
    "smollm": "I|'|M| camelCase|'s| |1|2|3|4|5| | e|\u0301|t| 中文|.|py|!|\n|\n|/|x| ",
    "falcon": "I|'|M| camelCase|'|s| |123|45| | e|\u0301|t| 中文|.|py|!|\n\n|/|x| ",
    "llama-bpe": "I|'M| camelCase|'s| |123|45| | e|\u0301t| 中文|.py|!\n\n|/x| ",
    "qwen2": "I|'M| camelCase|'s| |1|2|3|4|5| | e|\u0301t| 中文|.py|!\n\n|/x| ",
    "qwen35": "I|'M| camelCase|'s| |1|2|3|4|5| | e\u0301t| 中文|.py|!\n\n|/x| ",
    "tekken": "I|'M| camel|Case|'s| |1|2|3|4|5| | e\u0301t| 中文|.py|!\n\n/|x| ",
    "gpt-4o": "I'M| camel|Case's| |123|45| | e\u0301t| 中文|.py|!\n\n/|x| ",
    "deepseek-llm": "I|'|M| camelCase|'|s| |12345| | e|\u0301|t| |中文|.|py|!|\n|\n|/|x| ",
    "deepseek-coder": "I|'|M| camelCase|'|s| |1|2|3|4|5| | e|\u0301|t| |中文|.|py|!|\n|\n|/|x| ",
    "deepseek-v3": "I|'M| camelCase|'s| |123|45| | e\u0301t| |中文|.py|!\n\n|/x| ",
}


@pytest.mark.parametrize("name", WORDS)
def test_each_rule_cuts_a_text_into_its_own_words(name):
    splitter = Tokenizer.from_str(tokenizer_json(byte_level(pre=name), PATH).text).pre_tokenizer
    words = [decoders.ByteLevel().decode([word]) for word, _ in splitter.pre_tokenize_str(TEXT)]
    assert "|".join(words) == WORDS[name]
