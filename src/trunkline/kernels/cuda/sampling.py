"""Samples a token from each row of logits without sorting it: top-k and top-p are found by bisection."""

import triton
import triton.language as tl

# Stands for -inf, so that there is a midpoint between any two logits.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _block(logits, start, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Past the vocabulary's end it holds -inf, which is below every floor."""
    token = start + tl.arange(0, BLOCK)
    x = tl.load(logits + token, token < VOCABULARY, 0.0)
    return tl.where(token < VOCABULARY, tl.maximum(x, _LOWEST), float("-inf"))


@triton.jit
def _weights(x, floor, best, coldness):
    return tl.where(x >= floor, tl.exp((x - best) * coldness), 0.0)


@triton.jit
def _best(logits, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The maximum, with NaN counted as infinity, and the first token that has it."""
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(logits + token, token < VOCABULARY, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        tokens = tl.where(x > best, token, tokens)
        best = tl.maximum(best, x)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, tokens, VOCABULARY))


@triton.jit
def _mass(logits, floor, best, coldness, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        mass += _weights(_block(logits, start, VOCABULARY, BLOCK), floor, best, coldness)
    return tl.sum(mass)


@triton.jit
def _raise_floor(logits, floor, best, coldness, goal, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor that keeps a mass of `goal`, or a count if `coldness` is None.

    Both ends of the bracket move to logits that occur, so it closes in about a dozen passes.
    """
    ceiling = best
    while floor < ceiling:
        middle = floor / 2 + ceiling / 2
        middle = tl.where(middle > floor, middle, ceiling)
        kept = tl.zeros((BLOCK,), tl.float32)
        above = tl.full((BLOCK,), float("inf"), tl.float32)
        below = tl.full((BLOCK,), _LOWEST, tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            x = _block(logits, start, VOCABULARY, BLOCK)
            if coldness is None:
                kept += (x >= middle).to(tl.float32)
            else:
                kept += _weights(x, middle, best, coldness)
            above = tl.where(x >= middle, tl.minimum(above, x), above)
            below = tl.where(x >= middle, below, tl.maximum(below, x))
        if tl.sum(kept) >= goal:
            floor = tl.min(above)
        else:
            ceiling = tl.max(below)
    return floor


@triton.jit
def _sample(logits, floor, best, coldness, uniform, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Rounding may leave the goal unmet, and then the last token with any weight is chosen."""
    goal = uniform * _mass(logits, floor, best, coldness, VOCABULARY, BLOCK)
    passed = tl.zeros((), tl.float32)
    chosen_start, chosen_goal = 0, goal
    for start in range(0, VOCABULARY, BLOCK):
        mass = tl.sum(_weights(_block(logits, start, VOCABULARY, BLOCK), floor, best, coldness))
        reached = (mass > 0) & (passed <= goal)
        chosen_start = tl.where(reached, start, chosen_start)
        chosen_goal = tl.where(reached, goal - passed, chosen_goal)
        passed += mass
    weights = _weights(_block(logits, chosen_start, VOCABULARY, BLOCK), floor, best, coldness)
    lane = tl.arange(0, BLOCK)
    first_past = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > chosen_goal), lane, BLOCK))
    return chosen_start + tl.minimum(first_past, tl.max(tl.where(weights > 0, lane, 0)))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "uniforms"])
def sample(
    logits, out, temperatures, top_ks, top_ps, min_ps, uniforms, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """Grid: rows. The filters are all None when every row is greedy."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCABULARY
    best, token = _best(logits, VOCABULARY, BLOCK)
    finite = tl.abs(best) < float("inf")
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        if finite & (temperature > 0) & (best > _LOWEST):
            coldness = 1 / tl.maximum(temperature, 1e-30)
            top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
            floor = tl.full((), _LOWEST, tl.float32)
            if (top_k > 0) & (top_k < VOCABULARY):
                floor = _raise_floor(logits, floor, best, None, top_k, VOCABULARY, BLOCK)
            if top_p < 1:
                goal = top_p * _mass(logits, floor, best, coldness, VOCABULARY, BLOCK)
                floor = _raise_floor(logits, floor, best, coldness, goal, VOCABULARY, BLOCK)
            if min_p > 0:
                floor = tl.maximum(floor, tl.minimum(best + tl.log(min_p) / coldness, best))
            token = _sample(logits, floor, best, coldness, tl.load(uniforms + row), VOCABULARY, BLOCK)
    tl.store(out + row, tl.where(finite, token, -1))
