"""Contexts that run Triton kernels on a CPU, with the results that they have on a GPU.

Snippets quote these, so each stands alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def triton_interpreter() -> Iterator[None]:
    """Run Triton kernels on the CPU, in their first configuration. To the code around them, tensors are on a GPU."""
    import functools
    import sys
    from types import SimpleNamespace
    from unittest.mock import patch

    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    interpreted = functools.cache(interpreter.InterpretedFunction)

    def is_cuda(x: torch.Tensor) -> bool:
        caller = sys._getframe(1).f_globals
        has_kernels = any(each is triton or isinstance(each, triton.KernelInterface) for each in caller.values())
        return (has_kernels and not caller["__name__"].startswith("torch.")) or x.device.type == "cuda"

    def argument(x: Any, convert: Any = interpreter._implicit_cvt) -> Any:
        if isinstance(x, float):
            return tl.tensor(interpreter.TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)
        return convert(x)

    def operation(self: Any, *args: Any, usual: Any = interpreter.InterpreterBuilder.binary_op) -> Any:
        # The interpreter gives a comparison the type of its operands, and then cannot combine it with a mask.
        result = usual(self, *args)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    gpu = SimpleNamespace(name="interpreter", multi_processor_count=4, major=8, minor=0)
    with (
        np.errstate(all="ignore"),
        patch.multiple(
            triton.JITFunction,
            run=lambda self, *args, **kwargs: interpreted(self.fn).run(*args, **kwargs),
            __call__=lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs),
        ),
        patch.object(type(triton.knobs.runtime), "interpret", True),
        patch.object(triton.runtime.Autotuner, "_bench", lambda *args, **kwargs: [0.0]),
        patch.object(interpreter, "_implicit_cvt", argument),
        patch.object(interpreter.InterpreterBuilder, "binary_op", operation),
        patch.object(torch.cuda, "get_device_properties", lambda device=None: gpu),
        patch.object(torch.Tensor, "is_cuda", property(is_cuda)),
        patch.object(torch.cuda.device, "__init__", lambda self, device: self.__dict__.update(idx=-1, prev_idx=-1)),
    ):
        yield


@contextlib.contextmanager
def true_bfloat16() -> Iterator[None]:
    """The interpreter truncates to bfloat16 where a GPU rounds, and does arithmetic on its bits as on integers."""
    from unittest.mock import patch

    import ml_dtypes
    import triton.language as tl
    from triton.runtime import interpreter

    known = {tl.bfloat16.name: np.dtype(ml_dtypes.bfloat16)}

    def dtype(kind: Any, usual: Any = interpreter._get_np_dtype) -> Any:
        # The interpreter builds its whole table of types for each question.
        if (name := kind.scalar.name) not in known:
            known[name] = usual(kind)
        return known[name]

    def cast(self: Any, x: Any, kind: Any) -> Any:
        return interpreter.TensorHandle(x.data.astype(dtype(kind)), kind.scalar)

    def total(self: Any, x: Any) -> Any:
        # A GPU adds in a tree. NumPy would add 16-bit numbers one after the other, and stall.
        data = x.handle.data.astype(np.float32) if x.dtype in (tl.float16, tl.bfloat16) else x.handle.data
        return self.to_tensor(data.sum(self.axis, keepdims=self.keep_dims), x.dtype)

    def load(at: Any, mask: Any, other: Any, kind: Any, usual: Any = interpreter._interpreter.load) -> Any:
        if kind != ml_dtypes.bfloat16:
            return usual(at, mask, other, kind)
        return usual(at, mask, other.view(np.uint16), np.dtype(np.uint16)).view(kind)

    def store(at: Any, x: Any, mask: Any, usual: Any = interpreter._interpreter.store) -> Any:
        return usual(at, x.view(np.uint16) if x.dtype == ml_dtypes.bfloat16 else x, mask)

    def atomic(
        op: Any, at: Any, x: Any, mask: Any, *rest: Any, usual: Any = interpreter._interpreter.atomic_rmw
    ) -> Any:
        if x.dtype != ml_dtypes.bfloat16:
            return usual(op, at, x, mask, *rest)
        before, waiting = np.zeros_like(x), np.array(mask, bool)
        while waiting.any():
            # Lanes that add to one address take turns.
            turn = np.zeros_like(waiting)
            turn.flat[np.flatnonzero(waiting)[np.unique(at[waiting], return_index=True)[1]]] = True
            before = load(at, turn, before, x.dtype)
            store(at, before + x, turn)
            waiting &= ~turn
        return before

    def constant(self: Any, value: float) -> Any:
        return cast(self, self.get_fp32(value), tl.bfloat16)

    with (
        patch.object(interpreter, "_get_np_dtype", dtype),
        patch.multiple(interpreter.InterpreterBuilder, cast_impl=cast, get_bf16=constant, create=True),
        patch.multiple(interpreter._interpreter, load=load, store=store, atomic_rmw=atomic),
        patch.object(interpreter.ReduceOps, "sum", total),
    ):
        yield


@contextlib.contextmanager
def interpreted_libdevice() -> Iterator[None]:
    """The interpreter has none of CUDA's mathematical library. These are torch's functions, rounded once."""
    from unittest.mock import patch

    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    aliases = {"rint": "round", "finitef": "isfinite", "isfinited": "isfinite", "normcdf": "ndtr", "dividef": "div"}

    def apply(name: str, *args: Any) -> Any:
        name = name.removeprefix("fast_").removesuffix("_rn")
        names = (aliases.get(name, name), name.removesuffix("f"))
        found = [getattr(module, each) for each in names for module in (torch, torch.special) if hasattr(module, each)]
        if not found:
            raise NotImplementedError(f"libdevice.{name} is not supported in interpreter mode")
        tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
        first = max(tensors, key=lambda each: each.handle.data.size)
        result = found[0](*(torch.from_numpy(each.handle.data.astype(float)) for each in tensors))
        kind = tl.int1 if result.dtype is torch.bool else first.dtype
        handle = interpreter.TensorHandle(result.numpy().astype(interpreter._get_np_dtype(kind)), kind)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if first.shape else kind)

    def with_functions(self: Any, rewrite: Any = interpreter.InterpretedFunction.rewrite) -> Any:
        kernel = rewrite(self)
        for name in kernel.__code__.co_names:
            owners = (vars(libdevice), vars(tl.extra.cuda.libdevice), kernel.__globals__)
            for owner in (x for x in owners if str(getattr(x.get(name), "__module__", "")).endswith(".libdevice")):
                stack.callback(owner.__setitem__, name, owner[name])
                owner[name] = lambda *args, name=owner[name].__name__: apply(name, *args)
        return kernel

    with contextlib.ExitStack() as stack, patch.object(interpreter.InterpretedFunction, "rewrite", with_functions):
        yield


@contextlib.contextmanager
def bounds_checked() -> Iterator[None]:
    """Raise if an interpreted kernel reads or writes outside the memory of the tensors that it was given."""
    from unittest.mock import patch

    from triton.runtime import interpreter

    builder, spans = interpreter.InterpreterBuilder, list[tuple[int, int]]()

    def launch(self: Any, *args: Any, usual: Any = interpreter.GridExecutor.__call__, **kwargs: Any) -> Any:
        spans.clear()
        return usual(self, *args, **kwargs)

    def argument(x: Any, convert: Any = interpreter._implicit_cvt) -> Any:
        if hasattr(x, "data_ptr"):
            storage = (x if isinstance(x, torch.Tensor) else x.base).untyped_storage()
            spans.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return convert(x)

    def from_integer(self: Any, *args: Any, usual: Any = builder.create_int_to_ptr) -> Any:
        # Such a pointer may lead to any tensor.
        spans.append((0, 1 << 63))
        return usual(self, *args)

    def checked(verb: str, usual: Any, mask_at: int) -> Any:
        def access(self: Any, *args: Any) -> Any:
            used = args[0].data[np.broadcast_to(args[mask_at].data, args[0].data.shape).astype(bool)]
            if used.size:
                first, last = int(used.min()), int(used.max())
                if not any(start <= first and last < end for start, end in spans):
                    raise IndexError(f"a Triton kernel {verb} out of bounds; check its mask and its strides")
            return usual(self, *args)

        return access

    with (
        patch.object(interpreter.GridExecutor, "__call__", launch),
        patch.object(interpreter, "_implicit_cvt", argument),
        patch.multiple(
            builder,
            create_int_to_ptr=from_integer,
            create_masked_load=checked("reads", builder.create_masked_load, 1),
            create_masked_store=checked("writes", builder.create_masked_store, 2),
        ),
    ):
        yield


@contextlib.contextmanager
def races_checked() -> Iterator[None]:
    """Raise if a program updates what another one wrote. The interpreter runs them in turn, and a GPU all at once."""
    from unittest.mock import patch

    from triton.runtime import interpreter

    builder, most_addresses = interpreter.InterpreterBuilder, 1 << 14
    earlier, own, taken_over, atomics = set[int](), set[int](), dict[int, bytes](), list[bool]()

    def lanes(at: Any, mask: Any, x: Any) -> Iterator[tuple[int, bytes]]:
        used = np.broadcast_to(mask.data, at.data.shape).astype(bool)
        values = np.broadcast_to(x.data, at.data.shape)[used]
        return zip(at.data[used].tolist(), values.view(f"V{values.itemsize}").tolist(), strict=True)

    def is_watched(at: Any) -> bool:
        # A kernel with atomics may hold a lock. A race shows among a few small programs, so large ones are passed by.
        return not atomics and len(earlier) + len(own) + at.data.size <= most_addresses

    def next_program(self: Any, *index: int, usual: Any = builder.set_grid_idx) -> None:
        earlier.update(own)
        for each in (own, taken_over) if any(index) else (own, taken_over, earlier, atomics):
            each.clear()
        usual(self, *index)

    def load(self: Any, at: Any, mask: Any, *rest: Any, usual: Any = builder.create_masked_load) -> Any:
        x = usual(self, at, mask, *rest)
        if earlier and is_watched(at) and not earlier.isdisjoint(at.data.ravel().tolist()):
            taken_over.update(each for each in lanes(at, mask, x) if each[0] in earlier and each[0] not in own)
        return x

    def store(self: Any, at: Any, x: Any, mask: Any, *rest: Any, usual: Any = builder.create_masked_store) -> Any:
        if self.grid_dim != (1, 1, 1) and is_watched(at):
            written = dict(lanes(at, mask, x))
            if any(written.get(address, value) != value for address, value in taken_over.items()):
                remedy = "use tl.atomic_add, or give each program a row of its own and sum the rows"
                raise RuntimeError(f"a Triton kernel has a race: two programs update one address; {remedy}")
            own.update(written)
        return usual(self, at, x, mask, *rest)

    def noted(usual: Any) -> Any:
        def atomic(*args: Any) -> Any:
            atomics.append(True)
            return usual(*args)

        return atomic

    with patch.multiple(
        builder,
        set_grid_idx=next_program,
        create_masked_load=load,
        create_masked_store=store,
        **{name: noted(getattr(builder, name)) for name in dir(builder) if name.startswith("create_atomic_")},
    ):
        yield
