SMALL = "agent --turns 6 --edit-turn 4 --system-tokens 100 --result-tokens 16 --reply-tokens 3 --json"


def test_tokens_computed_with_a_cache_and_without(start_mock, bench, medians):
    report = bench(SMALL, start_mock().url, start_mock("llama.cpp", remembers=0).url)
    with_cache, without = medians(report, 0), medians(report, 1)
    # The second result becomes 2 tokens, and the two turns after it come again.
    assert with_cache["computed_at_edit"] == 2 + 2 * 19
    assert with_cache["computed_tokens"] == with_cache["minimum_tokens"] == 116 + 4 * 19 + 40
    assert without["computed_at_edit"] == 116 + 3 + 40
