import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels

X, LABELS = np.zeros((2, 3), np.float32), np.zeros(2, np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.bce(LABELS, LABELS), TypeError, "input has dtype int32; cast it"),
        (lambda: kernels.bce(X, X[0]), ValueError, r"give it the input's shape, \(2, 3\)"),
        (lambda: kernels.bce(X, X + 1j), TypeError, "target has dtype complex64"),
        (lambda: kernels.bce(X, X, reduction="max"), ValueError, "no reduction 'max'"),
        (lambda: kernels.bce(X, X, implementation="cuda"), ValueError, "no implementation 'cuda'"),
        (lambda: kernels.bce_value_and_grad(X, X, cotangent=X), ValueError, "cotangent has shape"),
        (lambda: kernels.bce_with_logits(X, X, pos_weight=X.T), ValueError, "pos_weight has shape"),
        (lambda: kernels.cross_entropy(X, X), TypeError, "integer class indices"),
        (lambda: kernels.cross_entropy(X.T, LABELS), ValueError, r"pass shape \(3,\)"),
        (lambda: kernels.cross_entropy(X[:, :0], LABELS), ValueError, "C ≥ 1"),
        (lambda: kernels.cross_entropy(X, LABELS, X), ValueError, "one per class"),
        (lambda: kernels.cross_entropy(X, LABELS, label_smoothing=2), ValueError, "from 0 to 1"),
        (
            lambda: jax.grad(lambda s: kernels.cross_entropy(X, LABELS, label_smoothing=s))(0.1),
            TypeError,
            "static",
        ),
        (lambda: jax.grad(lambda lambd: kernels.hardshrink(1.0, lambd))(0.1), TypeError, "lambd is compiled"),
        (lambda: kernels.linear_cross_entropy(X, X.T, LABELS), ValueError, r"one row for each class, \(C, 3\)"),
        (lambda: kernels.linear_cross_entropy(X, np.float16(X), LABELS), TypeError, "cast it to the input's"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS[:1]), ValueError, "one class for each token"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS, linear_bias=X[0]), ValueError, "linear_bias has shape"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS, softcap=0), ValueError, "None for no cap"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS, z_loss=-1), ValueError, "0 or more"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS, memory_budget=2), ValueError, "pass 44 or more"),
        (lambda: kernels.linear_cross_entropy(X, X, LABELS, vocabulary_axis="v"), ValueError, "inside a jax.shard_map"),
        (lambda: kernels.Settings(chunk=100), ValueError, "multiple of 1024"),
        (lambda: kernels.Settings(block_bytes=2**20), ValueError, "does not fit"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_float64_is_refused_rather_than_narrowed():
    with jax.enable_x64(True), pytest.raises(TypeError, match="float64"):
        kernels.hardshrink(jnp.zeros(3, jnp.float64))


@pytest.mark.parametrize(("implementation", "path"), [("auto", "xla"), ("kernel", "interpreter"), ("xla", "xla")])
def test_the_reported_path_is_the_one_that_is_traced(implementation, path):
    with jax.default_device(jax.devices("cpu")[0]):
        assert kernels.execution_path(implementation) == path
        jaxpr = jax.make_jaxpr(lambda x: kernels.hardshrink(x, implementation=implementation))(X)
    assert ("loss_kernel" in str(jaxpr)) == (path == "interpreter")


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import jax, jax._src.xla_bridge
before = dict(jax.config.values)
import oracle.kernels_pallas
assert not jax._src.xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
