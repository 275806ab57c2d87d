"""One call on a whole batch, for its value, with none of the copies that an ordinary case makes."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oracle import guard
from oracle.adapters.base import attempt
from oracle.case import Case
from oracle.dtypes import Array
from oracle.observation import Adapter, Cost, Failure, Reading
from oracle.probe import VALUE


@dataclass(frozen=True, eq=False)
class WholeCase(Case):
    """Its arrays are the user's own, in their own dtypes."""

    def typed(self, key: str) -> Array:
        array = self.arrays[key]
        real = key not in self.tensors or self.form.tensors[key].real
        return np.asarray(array, self.dtype.numpy if real else np.int64)

    @property
    def units(self) -> Any:  # type: ignore[override]
        """Only the names: laying the tensors out as units could copy them."""
        return _Names({name: None for name in self.tensors if self.form.tensors[name].real})


@dataclass(frozen=True)
class _Names:
    reals: Mapping[str, None] = field(default_factory=dict)


def whole_value(adapter: Adapter, case: WholeCase) -> Reading | Failure:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return guard.protect(lambda: attempt(lambda: _value(adapter, case)), slow=adapter.cost is Cost.BUILD)


def _value(adapter: Any, case: WholeCase) -> Reading | Failure:
    eager = sys.modules.get("oracle.adapters.torch_eager")
    if eager is None or type(adapter) is not eager.TorchAdapter:
        return adapter.observe(case, [VALUE]).results[VALUE]  # type: ignore[no-any-return]
    # Past its observe(), which keeps a second copy of each tensor to see whether the call changes it.
    tensors = [adapter.tensor(case, name) for name in case.tensors]
    return eager.read(adapter.callee.bound(case)(*tensors))  # type: ignore[no-any-return]
