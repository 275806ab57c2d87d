"""torch's own functions, found by the ops' names. Only its modules need a table."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.backend import Backend, framework_at
from oracle.adapters.binding import Binding
from oracle.adapters.callee import Callee, callee_of, defined, signature_of
from oracle.ops import OPS
from oracle.spec.case import Variant
from oracle.spec.observation import Adapter, Offer
from oracle.spec.op import REDUCTION_CODES, Op, Overload

#: Ops of other libraries and of papers.
NOT_IN_TORCH = frozenset(
    {
        "box_iou_loss",
        "causal_lm_loss",
        "complete_box_iou_loss",
        "cross_entropy_z_loss",
        "dice_loss",
        "distance_box_iou_loss",
        "dpo_loss",
        "geglu",
        "generalized_box_iou_loss",
        "grpo_loss",
        "hinge_loss",
        "ipo_loss",
        "jsd_loss",
        "kl_estimator",
        "kto_loss",
        "linear_jsd",
        "load_balancing_loss",
        "log_cosh",
        "ntxent",
        "orpo_loss",
        "poly_loss_cross_entropy",
        "ppo_policy_loss",
        "ppo_value_loss",
        "router_z_loss",
        "sigmoid_cross_entropy_with_logits",
        "sigmoid_focal_loss",
        "simpo_loss",
        "softmax_focal_loss",
        "swiglu",
        "tversky_loss",
    }
)
#: Where the op's torch name does not lead to the function.
FUNCTIONS = {
    name: f"(lambda grad_output, output, dim: torch.ops.aten.{name}(grad_output, output, dim, output.dtype))"
    for name in ("_softmax_backward_data", "_log_softmax_backward_data")
}
_CATEGORICAL = "torch.distributions.Categorical(logits=input, validate_args=False)"
#: Ops that torch has under another signature, or as one step beyond a function of its own.
BINDINGS = {
    "entropy": Binding(f"{_CATEGORICAL}.entropy()"),
    "layer_norm": Binding("F.layer_norm(input, input.shape[-1:], weight, bias, eps)"),
    "rms_norm": Binding("F.rms_norm(input, input.shape[-1:], weight, eps)"),
    "token_log_probs": Binding(f"{_CATEGORICAL}.log_prob(target)"),
    "total_variation": Binding('F.l1_loss(input, target, reduction="none") / 2'),
}
#: Where the class is not the torch name in camel case.
MODULES = {
    "bce": "BCELoss",
    "bce_with_logits": "BCEWithLogitsLoss",
    "cross_entropy": "CrossEntropyLoss",
    "kl_div": "KLDivLoss",
}

_IMPORTS = "import torch\nimport torch.nn.functional as F"


def _names(op: Op) -> list[str]:
    return [name.removesuffix(".default") for name in (op.name, *op.aliases)]


def _callee(overload: Overload, expression: str, definitions: str = "", **matching: Any) -> Callee:
    preamble = "\n\n".join(filter(None, [_IMPORTS, definitions]))
    function = defined(f"{preamble}\nfound = {expression}", "found")
    return callee_of(overload, function, expression, preamble, **{"signature": signature_of(function), **matching})


def _function(op: Op, overload: Overload) -> Callee | None:
    import torch

    if op.name in BINDINGS:
        return BINDINGS[op.name].callee(overload, _IMPORTS)
    if op.name in FUNCTIONS:
        return _callee(overload, FUNCTIONS[op.name])
    if overload.backward:
        names = tuple(each.name for each in overload.parameters)
        # CTC's default overload takes its lengths as lists.
        aten_overload = "Tensor" if op.name == "_ctc_loss_backward" else "default"
        schema = getattr(getattr(torch.ops.aten, op.name), aten_overload)._schema
        named = [each.name for each in schema.arguments if each.kwarg_only]
        found = _callee(overload, f"torch.ops.aten.{op.name}.{aten_overload}")
        leading = tuple(name for name in names if name not in named)
        return replace(found, positional=leading, keywords={name: name for name in named}, explicit=frozenset(named))
    for prefix, module in (("F", torch.nn.functional), ("torch", torch)):
        for name in _names(op):
            if hasattr(module, name):
                return _callee(overload, f"{prefix}.{name}")
    return None


def _variants(op: Op, overload: Overload) -> dict[Variant, Callee]:
    found = {Variant.MODULE: _module(op, overload), Variant.OUT: _out(op, overload)}
    return {variant: callee for variant, callee in found.items() if callee}


def _module(op: Op, overload: Overload) -> Callee | None:
    import torch

    wanted = {name.replace("_", "") for name in _names(op)}
    name = MODULES.get(op.name) or next(
        (each for each in dir(torch.nn) if each[0].isupper() and each.lower() in wanted), None
    )
    if name is None:
        return None
    options = inspect.signature(getattr(torch.nn, name)).parameters
    definition = f"def module(*tensors, **options):\n    return torch.nn.{name}(**options)(*tensors)"
    found = _callee(overload, "module", definition)
    keywords = {ours: theirs for ours, theirs in found.keywords.items() if theirs in options}
    return replace(found, keywords=keywords, explicit=frozenset(keywords) & frozenset(overload.options))


def _out(op: Op, overload: Overload) -> Callee | None:
    """ATen's overload that writes into a given tensor, if it takes just the op's arguments."""
    import torch

    ours = {each.name for each in overload.parameters}
    for name in _names(op):
        packet: Any = getattr(torch.ops.aten, name, None)
        for aten_overload in {"out", "grad_input"} & set(packet.overloads() if packet else ()):
            arguments = getattr(packet, aten_overload)._schema.arguments
            outs = [each.name for each in arguments if each.is_out]
            inputs = {each.name: each for each in arguments if not each.is_out}
            source = {x: overload.main.name if x == "self" else x for x in inputs}
            source = {theirs: name for theirs, name in source.items() if name in ours}
            complete = all(each.has_default_value() or x in source for x, each in inputs.items())
            if len(outs) == 1 and complete and set(overload.required) <= set(source.values()):
                values = {
                    x: f"{REDUCTION_CODES}.index({x})" if x == "reduction" and not overload.backward else y
                    for x, y in source.items()
                }
                parameters = [
                    x if x in overload.required else f"{x}={overload.defaults.get(x)!r}"
                    for x in (each.name for each in overload.parameters)
                    if x in source.values()
                ]
                parameters.sort(key=lambda text: "=" in text)
                passed = ", ".join(f"{x}={y}" for x, y in values.items())
                # Some reducing kernels keep their terms in `out` first, and warn from C++ unless it is empty.
                body = f"torch.ops.aten.{name}.{aten_overload}({passed}, {outs[0]}=out if out.ndim else out.resize_(0))"
                return _callee(
                    overload, "with_out", f"def with_out({', '.join(parameters)}, *, out):\n    return {body}"
                )
    return None


@dataclass(frozen=True)
class TorchBackend(Backend):
    """torch's own functions, run eagerly, compiled or decomposed as its `framework` does."""

    name: str
    #: The "module:Class" of its framework.
    framework: str
    requires = ("torch", "pip install torch")

    def offers(self, op: Op) -> bool:
        return OPS.get(op.name) is op and op.name not in NOT_IN_TORCH

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        if (callee := _function(op, overload)) is None:
            return None
        variants = {} if op.name in BINDINGS else _variants(op, overload)
        return FrameworkAdapter(
            framework_at(self.framework, device), callee, Offer(callee.accepts), variants, one_pass=True
        )
