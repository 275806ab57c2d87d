"""The pytest plugin, which is installed as `pytest_loss_oracle`.

Every pytest run loads it, and a project may have an `oracle` module of its own. So it has a top-level name of its
own, and imports nothing of this package until a test asks for it. Its marker, fixture and flag say `loss_oracle`,
because suites that test against the Oracle database use the plain word.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from oracle.testing.marked import Checker

_NAME = "loss_oracle"
#: The node ids of the tests, classes and modules whose markers some test has taken the fixture for.
_USED = pytest.StashKey[set[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("loss-oracle")
    group.addoption("--loss-oracle", action="store_true", help="Also run the checks of [tool.oracle], as tests.")
    group.addoption("--loss-oracle-config", metavar="PATH", help="The same, with the table of this file.")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_USED] = set()
    config.addinivalue_line(
        "markers", "loss_oracle(*ops, dtype=None, **settings): one test per op and dtype, for the loss_oracle fixture."
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marked = list(metafunc.definition.iter_markers_with_node(_NAME))
    if not marked or _NAME not in metafunc.fixturenames:
        return
    _require_package()
    from oracle.testing.marked import parameters

    metafunc.config.stash[_USED].update(node.nodeid for node, _ in marked)
    markers = [marker for _, marker in marked]
    metafunc.parametrize(_NAME, parameters(metafunc.definition.name, markers), indirect=True)


@pytest.fixture
def loss_oracle(request: pytest.FixtureRequest) -> Checker:
    """Call it with a function, to assert that the function computes this test's op in this test's dtype."""
    if not hasattr(request, "param"):
        pytest.fail('the loss_oracle fixture needs a marker: @pytest.mark.loss_oracle("cross_entropy")', pytrace=False)
    from oracle.testing.marked import Checker

    if len(list(request.node.iter_markers(_NAME))) > len(request.param.markers):
        pytest.fail("a loss_oracle marker on a parameter is not checked; put it on the test", pytrace=False)
    return Checker(request.param)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Fail a test that is marked and checked nothing. This hook runs last, and so only after a test has passed."""
    checker = getattr(item, "funcargs", {}).get(_NAME)
    if checker is not None and not getattr(checker, "called", True):
        pytest.fail("nothing was checked; call the fixture with your function: loss_oracle(fused)", pytrace=False)
    # A marked class or module may hold other tests, as long as one of its tests takes the fixture.
    unused = (node.nodeid not in item.config.stash[_USED] for node, _ in item.iter_markers_with_node(_NAME))
    if checker is None and any(unused):
        pytest.fail("nothing was checked; take the loss_oracle fixture, and call it with your function", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    """Add the configured checks. This hook runs first, so that -k and --deselect see them too."""
    if config.getoption("loss_oracle") or config.getoption("loss_oracle_config"):
        _require_package()
        from oracle.testing.gate_items import Checks

        items += session.genitems(Checks.from_parent(session, name="loss-oracle", nodeid="loss-oracle"))


def _require_package() -> None:
    spec = importlib.util.find_spec("oracle")
    folders = spec.submodule_search_locations or () if spec else ()
    if not any((Path(folder) / "testing" / "marked.py").exists() for folder in folders):
        found = spec.origin if spec else "nothing"
        raise pytest.UsageError(f"`import oracle` finds {found}, not loss-oracle; rename it, or run `loss-oracle gate`")
