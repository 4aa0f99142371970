"""Compares the tokenizers that we rebuild from GGUF files with llama.cpp's own answers.

    python scripts/check_vocabularies.py FOLDER

FOLDER is llama.cpp's `models`. There, NAME.gguf.inp holds texts and NAME.gguf.out a line of ids for each.
"""

import sys
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.sources.gguf.header import read_header
from trunkline.sources.gguf.vocabulary import tokenizer_json
from trunkline.text.tokenizer import FileTokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def check(path: Path) -> bool:
    """Returns False if some ids differ. A refusal is no failure."""
    try:
        tokenizer = FileTokenizer(tokenizer_json(read_header(path).metadata, path), None)
    except StartupError as error:
        print(f"{path.name}: refused: {error}")
        return True
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    answers = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    wrong = [
        text
        for text, answer in zip(texts, answers, strict=True)
        if tokenizer.encode(text, add_special_tokens=False).tolist() != answer
    ]
    print(f"{path.name}: the same ids for {len(texts) - len(wrong)} of {len(texts)} texts")
    for text in wrong:
        print(f"    {text!r}")
    return not wrong


def main(folder: Path) -> None:
    results = [check(samples.with_suffix("")) for samples in sorted(folder.glob("*.gguf.inp"))]
    if not results:
        sys.exit(f"{folder} has no *.gguf.inp files")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
