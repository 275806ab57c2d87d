"""torch's functions, with each operator of the forward and backward passes replaced by its decomposition."""

from typing import Any

import torch

from oracle.adapters.framework import Call
from oracle.adapters.torch.eager import Torch
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Failure, Why


def decomposing() -> Any:
    """A context in which operators run as torch's decompositions of them. One with no entry raises."""
    from torch._decomp import decomposition_table
    from torch.utils._python_dispatch import TorchDispatchMode

    def only_moves_data(op: Any) -> bool:
        name = op.overloadpacket.__name__
        makes = name.endswith("_like") or name.lstrip("_").startswith("new_")
        answers = not any("Tensor" in str(each.type) for each in op._schema.returns)
        return bool(op.is_view or op._schema.is_mutable or makes or answers or name in ("clone", "_to_copy"))

    class Decomposing(TorchDispatchMode):
        depth = 0

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, core = kwargs or {}, torch.Tag.core in op.tags or op.namespace == "prims"
            computes = any(isinstance(x, torch.Tensor) for x in args) and not only_moves_data(op)
            # As in a compiler, the core operators that a decomposition is written in stay whole.
            if not computes or (core and (self.depth or op not in decomposition_table)):
                return op(*args, **kwargs)
            self.depth += 1
            try:
                with self:
                    result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
            finally:
                self.depth -= 1
            if result is NotImplemented and not self.depth:
                raise NotImplementedError(f"torch has no decomposition of {op}")
            return op(*args, **kwargs) if result is NotImplemented else result

    return Decomposing()


class DecomposedTorch(Torch):
    """Eager torch, through its table of decompositions."""

    # Writing into a tensor, and vmap, take operators of their own, which a compiler rewrites before it decomposes.
    variants = Torch.variants - {Variant.OUT, Variant.INPLACE, Variant.AMONG_OTHERS, Variant.VMAP}

    def modes(self, case: Case) -> list[Call]:
        return [decomposing]

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        # Snippets quote `decomposing`, so it cannot raise this package's own Refusal.
        if str(error).startswith("torch has no decomposition of"):
            return Failure(Why.REFUSED, str(error))
        return super().declines(error, case)
