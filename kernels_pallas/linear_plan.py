"""Turns a memory budget into the chunks in which `linear_cross_entropy` makes its logits."""

import dataclasses

from .tiles import round_up

# With this many tokens in a chunk, a prototype came within 10% of the time of an unchunked step on an H100.
_DEFAULT_TOKENS = 2048
# A small vocabulary gets more tokens than that, so that its chunks are not bound by their launches.
_DEFAULT_CHUNK_BYTES = 256 * 2**20
# Each chunk reads and writes the whole accumulator. For 512 tokens, that takes an H100 as long as one more matmul.
_FEWEST_TOKENS_TO_ACCUMULATE = 1024
_MATMUL_TILE = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    """The chunks. Where they do not divide an axis, the last one is moved back, and overlaps its neighbour."""

    #: Tokens in a chunk of the forward sweep, which has all classes.
    tokens: int
    #: Classes in a chunk of the backward sweep, which has all tokens. None if there is no backward sweep, because
    #: the forward one accumulates the gradients of the weight and the bias.
    classes: int | None


def _chunk(total: int, most: int) -> int:
    """The length of the fewest equal chunks of at most `most`, in whole matmul tiles where it is long enough."""
    unit = _MATMUL_TILE if most >= 4 * _MATMUL_TILE else 1
    count = -(-total // (most // unit * unit))
    return min(round_up(-(-total // count), unit), total)


def plan(
    tokens: int, features: int, classes: int, itemsize: int, *, budget: int | None, accumulator_bytes: int | None
) -> Plan:
    """The fastest plan whose temporaries fit in `budget` bytes, for a problem with these sizes.

    `accumulator_bytes` is what the forward sweep needs to accumulate the gradients of the weight and the bias, or
    None if it cannot, because each token has its own cotangent.
    """
    # Beside its logits, a token or a class has its float32 gradient and up to two copies of its features.
    feature_bytes = features * (4 + 2 * itemsize)
    token_bytes, class_bytes = classes * itemsize + feature_bytes, tokens * itemsize + feature_bytes
    least = max(token_bytes, class_bytes)
    if budget is None:
        budget = max(_DEFAULT_TOKENS * token_bytes, _DEFAULT_CHUNK_BYTES, least) + (accumulator_bytes or 0)
    if accumulator_bytes is not None:
        room = (budget - accumulator_bytes) // token_bytes
        if room >= (min(tokens, _FEWEST_TOKENS_TO_ACCUMULATE) if accumulator_bytes else 1):
            return Plan(_chunk(tokens, room), None)
    if budget < least:
        raise ValueError(f"memory_budget={budget} bytes cannot hold one row or column of logits; pass {least} or more")
    return Plan(_chunk(tokens, budget // token_bytes), _chunk(classes, budget // class_bytes))
