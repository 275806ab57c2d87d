"""The steps that measure how much one rounding of the inputs moves a result.

The sensitivity of a result q is eps times the sum, over the steps s, of |dq/dx · s|. Exact arithmetic and the float64
reference take the same steps.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from oracle.spec.domains import Interval
from oracle.spec.op import Overload
from oracle.spec.units import COTANGENT, natural

#: In a core of up to this many elements, each has a step of its own.
SMALL_CORE = 12
#: The elements of a larger core are dealt into this many groups, each of which moves as one.
GROUPS = 4


def steps(overload: Overload, arrays: Mapping[str, Any], xp: Any = np) -> list[dict[str, Any]]:
    """For the (units, *core) `arrays`, each step as a change of some of them, of the size of their natural
    variables.
    """
    origins = {tensor.relative_to for tensor in overload.tensors.values()}
    moved: list[dict[str, Any]] = []
    for name, tensor in overload.tensors.items():
        if name in arrays and tensor.continuous and name not in origins:
            assert isinstance(tensor.domain, Interval)
            size = natural(overload, arrays, name, xp)
            for label in tensor.domain.hard:
                size = xp.where(arrays[name] == label, 0, size)
            moved.append({name: xp.where(xp.isfinite(size), size, 0)})
    # The terms of a row's cotangent or direction can cancel too. No result uses two directions, so all move at once.
    seeds = {key: array for key, array in arrays.items() if key not in overload.tensors and _core_size(array) > 1}
    moved.append({key: array for key, array in seeds.items() if key == COTANGENT})
    moved.append({key: array for key, array in seeds.items() if key != COTANGENT})
    return [
        {key: xp.where(_groups(size.shape[1:], xp) == group, size, 0) for key, size in sizes.items()}
        for sizes in moved
        for group in range(max(map(_group_count, sizes.values()), default=0))
    ]


def _core_size(array: Any) -> int:
    return math.prod(array.shape[1:])


def _group_count(array: Any) -> int:
    return _core_size(array) if _core_size(array) <= SMALL_CORE else GROUPS


def _groups(core: tuple[int, ...], xp: Any) -> Any:
    """The group of each element. Those of a matrix run along its diagonals, so that no row or column has only one."""
    if math.prod(core) <= SMALL_CORE:
        return np.arange(math.prod(core)).reshape(core)
    return sum(xp.indices(core, sparse=True)) % GROUPS
