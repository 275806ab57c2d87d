import contextlib
import importlib.util
import io
import json
import os
from dataclasses import dataclass

# Test processes share the cores, and a spinning OpenMP thread starves the other process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    """Paddle has no wheel for the newest Pythons and for some machines. In CI it must be there."""
    if "paddle" in item.nodeid and not os.environ.get("CI") and importlib.util.find_spec("paddle") is None:
        pytest.skip("Paddle is not installed")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole run, shared by xdist's workers, and never the user's own."""
    root = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "LOSS_ORACLE_CACHE", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache")
    )


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not strict JSON"))


@pytest.fixture
def cli():
    """Runs a command in this process. Commands that isolate an implementation still start their workers."""
    from oracle.cli.main import main

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main([str(each) for each in arguments])
        return Ran(code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def run_snippet():
    """Runs a snippet with this package out of reach, and returns what it printed after "observed:" and "exact:"."""
    import builtins

    from oracle.adapters import state

    def no_oracle(name, *args, **kwargs):
        assert name.partition(".")[0] != "oracle", "a snippet must stand alone"
        return __import__(name, *args, **kwargs)

    def run(source):
        printed = {}

        def capture(label, *values):
            printed[label.strip(": ")] = values[0] if len(values) == 1 else values

        scope = {"__builtins__": {**vars(builtins), "__import__": no_oracle, "print": capture}}
        if "import jax" not in source:
            with state.applied({}):
                exec(source, scope)
            return printed
        import jax

        before = {name: getattr(jax.config, name) for name in ("jax_enable_x64", "jax_default_device")}
        try:
            exec(source, scope)
        finally:
            for name, value in before.items():
                jax.config.update(name, value)
        return printed

    return run
