"""The frameworks' global settings, kept from passing between the user's program and each implementation."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False)
class Setting:
    """One of a framework's global settings."""

    package: str
    #: The statement that sets it, with {} for the `repr` of the value. It is run here, and quoted in snippets.
    statement: str
    #: The `repr` of its value in a new process.
    default: str
    #: Gets its value from the package.
    read: Callable[[Any], object]


#: The `repr` of each setting that is not at its default.
State: TypeAlias = Mapping[Setting, str]


def _jax_flag(name: str, default: object) -> Setting:
    return Setting(
        "jax", f'jax.config.update("{name}", {{}})', repr(default), lambda jax: _plain(getattr(jax.config, name))
    )


def _plain(value: object) -> object:
    """Some of JAX's flags are read as members of an enum, and set by their values."""
    return getattr(value, "value", value)


def _flushes_denormals(torch: Any) -> bool:
    """torch cannot be asked. It sets a flag of the processor, which Python's own arithmetic obeys too."""
    return sys.float_info.min / 2 == 0


def _default_device(torch: Any) -> str | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


X64 = _jax_flag("jax_enable_x64", False)
FLUSH = Setting("torch", "torch.set_flush_denormal({})", "False", _flushes_denormals)
_GRAD_MODE = Setting("torch", "torch.set_grad_enabled({})", "True", lambda torch: torch.is_grad_enabled())
_SETTINGS = (
    Setting("torch", "torch.set_default_dtype({})", "torch.float32", lambda torch: torch.get_default_dtype()),
    Setting("torch", "torch.set_default_device({})", "None", _default_device),
    FLUSH,
    _GRAD_MODE,
    Setting("torch", "torch.set_anomaly_enabled({})", "False", lambda torch: torch.is_anomaly_enabled()),
    Setting("torch", 'torch.set_autocast_enabled("cpu", {})', "False", lambda torch: torch.is_autocast_enabled("cpu")),
    Setting("torch", 'torch.set_autocast_enabled("cuda", {})', "False", lambda x: x.is_autocast_enabled("cuda")),
    Setting(
        "torch",
        "torch._C._set_deterministic_algorithms({0}[0], warn_only={0}[1])",
        "(False, False)",
        lambda x: (x.are_deterministic_algorithms_enabled(), x.is_deterministic_algorithms_warn_only_enabled()),
    ),
    # torch.set_float32_matmul_precision() and allow_tf32 both end in these two.
    *(
        Setting(
            "torch",
            f"torch.backends.{backend}.matmul.fp32_precision = {{}}",
            "'none'",
            lambda torch, backend=backend: torch._C._get_fp32_precision_getter(backend, "matmul"),  # type: ignore[misc]
        )
        for backend in ("cuda", "mkldnn")
    ),
    X64,
    _jax_flag("jax_debug_nans", False),
    _jax_flag("jax_debug_infs", False),
    _jax_flag("jax_disable_jit", False),
    _jax_flag("jax_default_matmul_precision", None),
    _jax_flag("jax_numpy_rank_promotion", "allow"),
    _jax_flag("jax_numpy_dtype_promotion", "standard"),
    Setting("paddle", "paddle.set_default_dtype({})", "'float32'", lambda paddle: paddle.get_default_dtype()),
)
#: The words that any way of making a setting has in common with its statement here.
_TOPICS = re.compile(r"default_dtype|default_device|flush_denormal|anomaly|autocast|deterministic|matmul|jax_\w+")


def current() -> State:
    """The state of the frameworks that are imported. None is imported for this."""
    values = ((each, repr(each.read(sys.modules[each.package]))) for each in _SETTINGS if each.package in sys.modules)
    return {setting: value for setting, value in values if value != setting.default}


def chosen_in(source: str | None) -> State:
    """The part of the current state that a live function runs under, given the `source` of its file if it has one.

    The command would import that file alone, so a setting that the file never mentions was made by other code. JAX's
    64-bit mode is the exception, because it is a choice for a whole program.
    """
    if source is None:
        return current()
    mentioned = set(_TOPICS.findall(source))
    return {x: value for x, value in current().items() if x is X64 or mentioned & set(_TOPICS.findall(x.statement))}


@contextlib.contextmanager
def applied(state: State) -> Iterator[None]:
    """A context in this `state`. Afterwards every setting is as it was, whatever the code inside has set."""
    before = current()
    _change(before, state)
    try:
        yield
    finally:
        _change(current(), before)


def statements(state: State) -> list[str]:
    """The statements that bring a new process into the `state`. Gradients are always recorded, as in the adapter."""
    return [each.statement.format("True" if each is _GRAD_MODE else value) for each, value in state.items()]


def _change(old: State, new: State) -> None:
    for setting in {**old, **new}:
        if old.get(setting) != new.get(setting):
            statement = setting.statement.format(new.get(setting, setting.default))
            exec(statement, {setting.package: sys.modules[setting.package]})
