"""The pre-tokenizers that `tokenizer.ggml.pre` names, which cut a text into words before any merge.

They cut where llama.cpp does. It knows the case of ASCII letters only, and applies no Unicode normalization.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the words that the one before it left
    ignore_merges: bool = False  # whether a word that is a token is taken whole
    add_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, signs, _SPACES])


def _by_case(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_GPT2 = (r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)
_LLAMA3 = (_by_word(_THREE_DIGITS),)
_GPT4O = (_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)
_FALCON = (r"[\p{P}$+<=>^~|`]+", *_GPT2, "[0-9]{3}")

# DeepSeek LLM's own list of the letters that have a case.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{_CASED}]+", _DEEPSEEK_SIGNS, r"\s+\z", _ASIAN, r"\p{N}+")
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NAMES_BY_RULE = {
    PreTokenizer(_GPT2): "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum",
    PreTokenizer((_DIGIT, *_GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer(_FALCON): "falcon",
    PreTokenizer(_LLAMA3): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer(_LLAMA3, ignore_merges=True): "glm4 glm5",
    PreTokenizer(_LLAMA3, ignore_merges=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0"
    ),
    PreTokenizer((_by_word(_DIGIT),)): (
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge"
    ),
    PreTokenizer((_by_word(_DIGIT, r"\p{L}\p{M}"),)): "qwen35",
    PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True): "tekken pixtral",
    PreTokenizer(_GPT4O): "gpt-4o llama4 minimax-m2 kanana2 talkie",
    PreTokenizer(_GPT4O, ignore_merges=True): "inkling2",
    PreTokenizer(_DEEPSEEK_LLM): "deepseek-llm",
    PreTokenizer(_DEEPSEEK_CODER): "deepseek-coder",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
}
PRE_TOKENIZERS = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}
