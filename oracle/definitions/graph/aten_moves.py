"""ATen operations that only move elements. Running one on the elements' positions shows where each goes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from oracle.definitions.graph.compounds import add_at
from oracle.definitions.graph.node import Node, computed, join, node
from oracle.spec.dtypes import Array

_MOVES = frozenset(
    """cat stack flip roll repeat tril triu diag_embed constant_pad_nd im2col pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d slice_scatter select_scatter diagonal_scatter
    gather index _unsafe_index index_select embedding take masked_select
    scatter index_put index_copy index_fill masked_scatter""".split()  # noqa: SIM905
)
#: The parameters that hold the elements to move. Any other tensor says where to.
_DATA = ("self", "tensors", "weight", "src", "source", "values", "value")


def shapes_depend_on_values(op: Any, args: Any) -> bool:
    """Whether the `op` makes a result whose shape depends on the integers or booleans among its `args`."""
    if op.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def lower(name: str, op: Any, functional: Any, given: Mapping[str, Any], args: Any, kwargs: Any) -> list[Node] | None:
    """The result of the `op`, or None if it is no move. `given` has its arguments by name, with nodes for tensors."""
    originals = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    if name == "scatter_add" or (
        name.startswith("scatter") and given.get("reduce") in ("add", "sum") and given.get("include_self", True)
    ):
        updates = node(given["src"] if "src" in given else given["value"])
        updates = updates[tuple(map(slice, given["index"].shape))] if updates.ndim else updates
        return [_added(torch.ops.aten.gather, given, originals, ("dim", "index"), updates)]
    if name == "index_add":
        updates = given["source"] * given["alpha"]
        return [_added(torch.ops.aten.index_select, given, originals, ("dim", "index"), updates)]
    if name == "index_put" and given["accumulate"]:
        return [_added(torch.ops.aten.index, given, originals, ("indices",), given["values"])]
    if name not in _MOVES or given.get("reduce"):
        return None
    # Position 0 stands for the zeros that an operation such as `tril` fills in.
    parts: list[Node] = [node(False)]

    def numbered(data: Any) -> Any:
        start = sum(part.size for part in parts)
        parts.append(node(data))
        return _positions(data, start) if isinstance(data, Node) else float(start)

    keys = [key for key in given if key in originals or key == "value"]
    positions = {key: pytree.tree_map(numbered, given[key]) if key in _DATA else given[key] for key in keys}
    index = _where_from(lambda arguments: functional(**arguments), positions, originals)
    return [join(parts).take(index)]


def _positions(x: Node, start: int = 0) -> torch.Tensor:
    return torch.arange(start, start + x.size, dtype=torch.float64).reshape(x.shape)


def _added(read: Any, given: Mapping[str, Any], originals: Mapping[str, Any], keys: Any, updates: Node) -> Node:
    """An operation that adds at the positions which the operation `read` takes its elements from."""
    arguments = {"self": _positions(given["self"]), **{key: given[key] for key in keys}}
    return add_at(given["self"], updates, _where_from(lambda each: read(*each.values()), arguments, originals))


def _where_from(call: Callable[[Any], Any], arguments: Mapping[str, Any], originals: Mapping[str, Any]) -> Any:
    """The result of the `call`, as integers that follow the nodes among its `arguments`."""
    leaves, structure = pytree.tree_flatten(dict(arguments))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Node)]

    def positions(*indices: Array) -> Array:
        known = dict(zip(places, map(torch.tensor, indices), strict=True))
        filled = pytree.tree_unflatten([known.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return np.asarray(call(filled).numpy().astype(np.int64))

    if all(leaves[place].primitive == "constant" for place in places):
        return computed(positions, [leaves[place] for place in places], ())
    now = {key: value if key in _DATA else originals.get(key, value) for key, value in arguments.items()}
    return computed(positions, [leaves[place] for place in places], tuple(call(now).shape))
