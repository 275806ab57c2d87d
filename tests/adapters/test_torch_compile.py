"""With the real Inductor. Each new program costs seconds, so the tests share one adapter and few shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch._dynamo
import torch._inductor.config
from torch.profiler import profile

import oracle
from oracle.adapters.registry import find_backend
from oracle.expect.expectations import exact_result
from oracle.ops import OPS
from oracle.spec.arguments import case_from
from oracle.spec.case import Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Why
from oracle.spec.quantity import VALUE, Mode, Quantity

OP, GRAD = OPS["softplus"], Quantity(Mode.GRAD, "input")


def new_adapter():
    return find_backend("torch-compile").adapter(OP, OP.overloads[0], None)


@pytest.fixture(scope="module")
def adapter():
    return new_adapter()


def case_of(length, variant=Variant.PLAIN):
    return replace(case_from(OP, {"input": np.linspace(-2, 3, length)}, DType.FLOAT32), variant=variant)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def eager_kernels(adapter, case, quantities):
    """Those of ATen's softplus kernels that a call runs, once it is compiled and found right."""
    for quantity, result in adapter.observe(case, quantities).results.items():
        np.testing.assert_allclose(result.values, exact_result(case, quantity), rtol=1e-5)
    with profile() as recorded:
        adapter.observe(case, quantities)
    return {event.name for event in recorded.events() if event.name.startswith("aten::softplus")}


def test_both_passes_run_generated_code_and_not_aten(adapter):
    eager = find_backend("torch").adapter(OP, OP.overloads[0], None)
    assert eager_kernels(eager, case_of(5), [VALUE, GRAD]) == {"aten::softplus", "aten::softplus_backward"}
    assert not eager_kernels(adapter, case_of(5), [VALUE, GRAD])


def test_one_dynamic_graph_serves_other_lengths_and_a_static_one_does_not(adapter):
    adapter.observe(case_of(5), [VALUE])
    before = graphs()
    assert not eager_kernels(adapter, case_of(9), [VALUE]) and graphs() == before
    for count, length in enumerate((5, 9), 1):
        assert not eager_kernels(adapter, case_of(length, Variant.STATIC), [VALUE]) and graphs() == before + count


def test_past_the_recompile_limit_it_still_compiles_and_leaves_the_users_state_alone():
    adapter, compiled = new_adapter(), []
    own = torch.compile(lambda x: x + 1, backend=lambda graph, _: compiled.append(graph) or graph)
    own(torch.ones(2))
    with torch._dynamo.config.patch(recompile_limit=1):
        configs = [each.get_config_copy() for each in (torch._dynamo.config, torch._inductor.config)]
        for length in (5, 9):
            assert not eager_kernels(adapter, case_of(length, Variant.STATIC), [VALUE])
        assert [each.get_config_copy() for each in (torch._dynamo.config, torch._inductor.config)] == configs
    own(torch.ones(2))
    assert len(compiled) == 1


def test_an_eager_run_is_an_error_and_never_a_result():
    with torch.compiler.set_stance("force_eager"), pytest.raises(oracle.OracleError, match="ran the call eagerly"):
        oracle.compare("softplus", backend="torch-compile", dtype="float32")


def test_a_missing_compiler_is_named():
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(oracle.OracleError, match="install g"):
        new_adapter()


def test_what_a_compiled_graph_lacks_is_refused(adapter):
    results = adapter.observe(case := case_of(5), case.quantities).results
    assert {quantity.mode for quantity, each in results.items() if getattr(each, "why", None) is Why.REFUSED} == {
        Mode.JVP,
        Mode.HESS,
    }


def test_the_snippet_compiles_and_gives_the_same_bits(adapter, run_snippet):
    observed, before = adapter.observe(case_of(5), [VALUE, GRAD]).results[GRAD].values, graphs()
    printed = run_snippet("\n".join([*adapter.snippet(case_of(5), GRAD), 'print("observed:", observed.tolist())']))
    assert printed["observed"] == observed.tolist() and graphs() == before + 1
