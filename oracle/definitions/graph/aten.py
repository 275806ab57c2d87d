"""What ATen's operations mean. Any other is recorded through torch's own decomposition into these.

The recorder gives each result the shape and the kind that torch gave it, so `keepdim` and `dtype` need no code here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from oracle.definitions.graph import compounds as c
from oracle.definitions.graph.compounds import log, log1p, maximum, minimum, sigmoid, softplus, sqrt
from oracle.definitions.graph.node import Kind, Node, constant, join, node, pointwise, smooth, truncated, where
from oracle.spec.op import parameter_names


def bound(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of a call of the `op` by name, in the order of its schema."""
    found = {}
    for place, each in enumerate(op._schema.arguments):
        if not each.is_out:
            found[each.name] = args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
    return found


def lower(name: str, op: Any, given: Mapping[str, Any]) -> Sequence[Any] | None:
    """The results of the `op` on the `given` arguments, or None if it is not in the table."""
    if (function := _TABLE.get(f"{name}.{op._overloadname}") or _TABLE.get(name)) is None:
        return None
    named = {each.name for each in op._schema.arguments if each.kwarg_only}
    keywords = {key: given[key] for key in named & set(given) if key in parameter_names(function)}
    results = function(*(value for key, value in given.items() if key not in named), **keywords)
    return results if isinstance(results, tuple) else [results]


def _axes(x: Node, dim: Any = None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [each % x.ndim for each in dims] if x.ndim else []


def _reduction(function: Callable[[Node, Sequence[int]], Node]) -> Callable[..., Node]:
    return lambda x, dim=None, *_: function(x, _axes(x, dim))


def _along(function: Callable[[Node, int], Any]) -> Callable[..., Any]:
    return lambda x, dim=-1, *_: function(x.reshape(x.shape or (1,)), dim % max(x.ndim, 1))


def _top(x: Node, count: int | None, dim: int | None, descending: bool, stable: bool) -> tuple[Node, Node]:
    x = x.reshape((x.size,)) if dim is None or not x.ndim else x
    axis = (dim or 0) % x.ndim
    return c.top(x, x.shape[axis] if count is None else count, axis, descending=descending, stable=stable)


def _extreme(reduce: Callable[[Node, Sequence[int]], Node], descending: bool) -> Callable[..., Any]:
    return lambda x, dim, *_: (reduce(x, _axes(x, dim)), _top(x, 1, dim, descending, True)[1])


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return pointwise("div", a, b, least=Kind.REAL)
    return c.floor_divide(a, b) if rounding_mode == "floor" else c.truncated_divide(a, b)


def _variance(x: Node, dim: Any = None, correction: float | None = None) -> Node:
    return c.variance(x, _axes(x, dim), 1 if correction is None else correction)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid(2 * sqrt(2 / c.pi()) * (x + 0.044715 * x**3))
    return x * smooth("erfc", -x / sqrt(2)) / 2


def _nan_to_num(x: Node, nan: float | None, posinf: float | None, neginf: float | None) -> Node:
    # By default torch puts the dtype's largest number for infinity, which stays beyond every other here.
    for mask, value in ((c.isnan(x), nan or 0.0), (c.equal(x, math.inf), posinf), (c.equal(x, -math.inf), neginf)):
        x = x if value is None else where(mask, value, x)
    return x


def _reduced(losses: Node, reduction: int, weight: Node | None = None) -> Node:
    losses = losses if weight is None else losses * weight
    return (losses, c.mean(losses, _axes(losses)), losses.sum(_axes(losses)))[reduction]


def _bce(x: Node, target: Node, weight: Node | None, reduction: int) -> Node:
    terms = target * maximum(log(x), -100) + (1 - target) * maximum(log1p(-x), -100)
    return _reduced(-terms, reduction, weight)


def _bce_with_logits(x: Node, target: Node, weight: Node | None, pos_weight: Node | None, reduction: int) -> Node:
    positive = target if pos_weight is None else target * pos_weight
    return _reduced(positive * softplus(-x) + (1 - target) * softplus(x), reduction, weight)


def _nll(x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int) -> tuple[Node, Node]:
    axis, kept = min(1, x.ndim - 1), ~c.equal(target, ignore_index)
    labels = where(kept, target, 0)
    picked = c.take_along(x, labels.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :])), axis).reshape(target.shape)
    weights = where(kept, 1.0 if weight is None else weight.take(labels), 0)
    losses, total = where(kept, -picked * weights, 0), weights.sum(_axes(weights))
    return (losses.sum(_axes(losses)) / total if reduction == 1 else _reduced(losses, reduction)), total


def _multilabel_margin(x: Node, target: Node, reduction: int) -> Node:
    # torch's own decomposition also counts the padding after a row's -1.
    classes = x.shape[-1]
    x, target = (each.reshape((x.size // classes, classes)) for each in (x, target))
    listed = c.equal(c.cumsum(target < 0, 1), 0)
    is_target = c.any_of(c.equal(target[:, :, None], np.arange(classes)) & listed[:, :, None], [1])
    margins = maximum(1 - c.take_along(x, where(listed, target, 0), 1)[:, :, None] + x[:, None], 0)
    return _reduced(where(listed[:, :, None] & ~is_target, margins, 0).sum([1, 2]) / classes, reduction)


def _ctc(log_probs: Node, targets: Node, frames: Any, lengths: Any, blank: int, _: bool) -> Node:
    frames, lengths = (node(each).parameters["value"].tolist() for each in (frames, lengths))
    losses = []
    for row, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        start = sum(lengths[:row]) if targets.ndim == 1 else row * targets.shape[1]
        # The states are the labels with blanks around them. A path stays, steps on, or skips a blank.
        states = np.arange(2 * length + 1)
        labels = join([blank, targets]).take(np.where(states % 2, 1 + start + states // 2, 0))
        may_skip = ~c.equal(labels, labels.take(np.maximum(states - 2, 0))) & (states % 2 == 1)
        paths = where(states == 0, 0.0, -math.inf)
        for frame in range(count):
            before = join([-math.inf, -math.inf, paths])
            moves = join([paths, before[1:-1], where(may_skip, before[:-2], -math.inf)]).reshape((3, len(states)))
            paths = c.logsumexp(moves, [0]).reshape(states.shape) + log_probs[frame, row].take(labels)
        losses.append(-c.logsumexp(paths[-2:], [0]))
    return join(losses)


def _huber(difference: Node, delta: float) -> Node:
    return where(abs(difference) < delta, difference * difference / 2, delta * (abs(difference) - delta / 2))


def _smooth_l1(x: Node, target: Node, reduction: int, beta: float) -> Node:
    return _reduced(_huber(x - target, beta) / beta if beta else abs(x - target), reduction)


def _layer_norm(x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> tuple[Node, ...]:
    axes = range(x.ndim - len(shape), x.ndim)
    mean, gain = c.mean(x, axes), 1 / sqrt(c.variance(x, axes) + eps)
    result = (x - mean) * gain * (1 if weight is None else weight)
    return result if bias is None else result + bias, mean, gain


def _safe_softmax(x: Node, axes: Sequence[int]) -> Node:
    return where(c.all_of(c.equal(x, -math.inf), axes), 0, c.softmax(x, axes))


def _attention(
    query: Node, key: Node, value: Node, _: float, causal: bool, attn_mask: Node | None = None, scale: Any = None
) -> Node:
    heads = np.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    scores = c.matmul(query, key[:, heads].transpose((0, 1, 3, 2)))
    scores = scores / sqrt(query.shape[-1]) if scale is None else scores * scale
    scores = scores if attn_mask is None else scores + attn_mask
    scores = where(np.tri(*scores.shape[-2:], dtype=bool), scores, -math.inf) if causal else scores
    return c.matmul(_safe_softmax(scores, [3]), value[:, heads])


def _convolution(x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, transposed, _, groups = settings
    if transposed:
        raise NotImplementedError
    window = weight.shape[2:]
    stride, padding, dilation = (np.broadcast_to(each, len(window)) for each in (stride, padding, dilation))
    # Position 0 holds the zero that pads.
    positions = np.pad(1 + np.arange(x.size).reshape(x.shape), [(0, 0), (0, 0), *((n, n) for n in padding)])
    reach = tuple((np.array(window) - 1) * dilation + 1)
    patches: Any = np.lib.stride_tricks.sliding_window_view(positions, reach, tuple(range(2, x.ndim)))
    patches = patches[(..., *(slice(None, None, n) for n in (*stride, *dilation)))]
    places = math.prod(patches.shape[2 : x.ndim])
    patches = patches.reshape(x.shape[0], groups, -1, places, math.prod(window)).swapaxes(3, 4)
    columns = join([0.0, x]).take(patches.reshape(x.shape[0], groups, -1, places))
    filters = weight.reshape((groups, weight.shape[0] // groups, columns.shape[2]))
    result = c.matmul(filters, columns).reshape((x.shape[0], weight.shape[0], places))
    return result if bias is None else result + bias.reshape((bias.size, 1))


def _histogram(x: Node, bins: int, low: float, high: float) -> Node:
    if low == high:
        raise NotImplementedError
    places = minimum(c.floor((x - low) * bins / (high - low)), bins - 1).to(Kind.INTEGER)
    return c.add_at(constant(np.zeros(bins)), node(1.0), where((x >= low) & (x <= high), places, bins))


def _counts(x: Node, weights: Node | None, least: int) -> Node:
    values = x.parameters["value"]
    return c.add_at(constant(np.zeros(max(least, values.max(initial=-1) + 1), int)), node(weights or 1), x)


def _distances(a: Node, b: Node, order: float, *_: Any) -> Node:
    differences = a.reshape((*a.shape[:-1], 1, a.shape[-1])) - b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return c.norm(differences, order, [differences.ndim - 1])


def _scaled_sum(x: Node, term: Node, beta: float, alpha: float) -> Node:
    return x * beta + term * alpha if beta else term * alpha


def _linspace(start: Any, end: Any, steps: int) -> Node:
    return node(start) + (node(end) - node(start)) * node(np.arange(steps)) / max(steps - 1, 1)


def _arange(start: float, end: float, step: float = 1) -> Node:
    return constant(np.arange(len(torch.arange(start, end, step, dtype=torch.float64)))) * step + start


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: c.positional(function) for name, function in c.POINTWISE.items()},
    # New tensors. One that is never written to holds no numbers.
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"), lambda *_: math.nan),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"), lambda *arguments: arguments[-1]),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), lambda x: x),
    "copy": lambda _, source, *__: source,
    "linspace": _linspace,
    "arange.default": lambda end: _arange(0, end),
    "arange": _arange,
    # Arithmetic.
    "add": lambda a, b, alpha=1: a + node(b) * alpha,
    "sub": lambda a, b, alpha=1: a - node(b) * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": c.floor_divide,
    "remainder": lambda a, b: a - c.floor_divide(a, b) * b,
    "fmod": lambda a, b: a - c.truncated_divide(a, b) * b,
    "reciprocal": lambda x: 1 / x,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "log2": lambda x: log(x) / log(2),
    "log10": lambda x: log(x) / log(10),
    "logaddexp": c.logaddexp,
    "xlogy": lambda x, y: x * log(y),
    "special_xlog1py": lambda x, y: x * log1p(y),
    "polygamma": lambda order, x: smooth("polygamma", x, order=order),
    "sgn": c.sign,
    "trunc": truncated,
    "round.default": c.round_to_even,
    # Comparisons and selection.
    "isnan": c.isnan,
    "isinf": c.isinf,
    "isposinf": lambda x: c.equal(x, math.inf),
    "isneginf": lambda x: c.equal(x, -math.inf),
    "nan_to_num": _nan_to_num,
    "equal": lambda a, b: c.all_of(c.equal(a, b), _axes(a)).reshape(()) if a.shape == b.shape else False,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "maximum": c.positional(maximum),
    "minimum": c.positional(minimum),
    "clamp": c.clamp,
    "hardtanh": c.clamp,
    "clamp_min": c.positional(maximum),
    "clamp_max": c.positional(minimum),
    "bitwise_not": Node.__invert__,
    "logical_not": lambda x: ~x.to(Kind.BOOLEAN),
    **{f"bitwise_{name}": lambda a, b, *, name=name: pointwise(name, a, b) for name in ("and", "or", "xor")},
    **{
        f"logical_{name}": lambda a, b, *, name=name: pointwise(name, a.to(Kind.BOOLEAN), b.to(Kind.BOOLEAN))
        for name in ("and", "or", "xor")
    },
    # Reductions, scans and sorting.
    "sum": _reduction(Node.sum),
    "mean": _reduction(c.mean),
    "prod": _reduction(c.product),
    "any": _reduction(c.any_of),
    "all": _reduction(c.all_of),
    **dict.fromkeys(("amax", "max.default"), _reduction(c.largest)),
    **dict.fromkeys(("amin", "min.default"), _reduction(c.smallest)),
    "max.dim": _extreme(c.largest, descending=True),
    "min.dim": _extreme(c.smallest, descending=False),
    "argmax": lambda x, dim, _: _top(x, 1, dim, True, True)[1],
    "argmin": lambda x, dim, _: _top(x, 1, dim, False, True)[1],
    "sort": lambda x, dim, descending, stable=False: _top(x, None, dim, descending, bool(stable)),
    "topk": lambda x, count, dim, largest, _: _top(x, count, dim, largest, False),
    "var.correction": _variance,
    "std.correction": lambda x, dim, correction=None: sqrt(_variance(x, dim, correction)),
    "var_mean.correction": lambda x, dim, correction=None: (_variance(x, dim, correction), c.mean(x, _axes(x, dim))),
    "linalg_vector_norm": lambda x, order, dim, _: c.norm(x, order, _axes(x, dim)),
    "logsumexp": _reduction(c.logsumexp),
    "histc": _histogram,
    "bincount": _counts,
    "_cdist_forward": _distances,
    "_euclidean_dist": lambda a, b: _distances(a, b, 2),
    "cummax": _along(lambda x, axis: c.scan(maximum, x, axis)),
    "cummin": _along(lambda x, axis: c.scan(minimum, x, axis)),
    "cumsum": _along(c.cumsum),
    "cumprod": _along(lambda x, axis: c.scan(Node.__mul__, x, axis)),
    "logcumsumexp": _along(lambda x, axis: c.scan(c.logaddexp, x, axis)),
    # Products of matrices.
    **dict.fromkeys(("mm", "bmm"), c.matmul),
    "mv": lambda a, b: c.matmul(a, b.reshape((b.size, 1))),
    "dot": lambda a, b: (a * b).sum([0]),
    **dict.fromkeys(("addmm", "baddbmm"), lambda x, a, b, beta, alpha: _scaled_sum(x, c.matmul(a, b), beta, alpha)),
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    # Activations, norms and losses, in forms with no tie where the function is smooth.
    "sigmoid": c.positional(sigmoid),
    "relu": lambda x: maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * smooth("tanh", softplus(x)),
    "gelu": _gelu,
    "softplus": lambda x, beta, threshold: where(x * beta > threshold, x, softplus(x * beta) / beta),
    "log_sigmoid_forward": lambda x: -softplus(-x),
    "_softmax": _reduction(c.softmax),
    "_safe_softmax": _reduction(_safe_softmax),
    "_log_softmax": _reduction(c.log_softmax),
    "native_layer_norm": _layer_norm,
    "binary_cross_entropy": _bce,
    "binary_cross_entropy_with_logits": _bce_with_logits,
    "soft_margin_loss": lambda x, target, reduction: _reduced(softplus(-target * x), reduction),
    "mse_loss": lambda x, target, reduction: _reduced((x - target) ** 2, reduction),
    "huber_loss": lambda x, target, reduction, delta: _reduced(_huber(x - target, delta), reduction),
    "multilabel_margin_loss_forward": _multilabel_margin,
    "_ctc_loss": _ctc,
    "smooth_l1_loss": _smooth_l1,
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll),
}
