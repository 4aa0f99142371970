import re
from pathlib import Path

import pytest

from trunkline import cache, scheduler

FEATURES = re.compile(
    r"eagle|lookup|speculat|draft|guess|lora\b|mamba|recurren|hybrid|sliding|window|attention|cuda|gpu|cpu"
    r"|redis|valkey|dashboard|grammar|llama|qwen|gemma|openai|anthropic|sglang|http|cache_control|float16",
    re.IGNORECASE,
)


@pytest.mark.parametrize("package", [cache, scheduler])
def test_the_books_know_properties_and_no_feature_by_name(package):
    files = list(Path(package.__file__).parent.glob("*.py"))
    assert len(files) > 5
    assert not [(file.name, word) for file in files for word in FEATURES.findall(file.read_text())]
