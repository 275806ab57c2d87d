import itertools
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.cases.generated.valid import spellings
from oracle.ops import OPS
from oracle.spec.constraints import option_violations, violations
from oracle.spec.domains import Interval
from oracle.spec.op import Op, Option, Overload, Rule, Tensor


def broken_by(sample):
    return [each.constraint for each in violations(sample.overload, sample.tensors, sample.all_options)]


def settings(sample):
    options = {name: repr(value) for name, value in {**sample.overload.defaults, **sample.options}.items()}
    present = {name: name in sample.tensors for name in sample.overload.tensors}
    return {"dtype": sample.dtype, **options, **present}


@pytest.mark.parametrize("op", OPS)
def test_valid_samples_are_valid_distinct_seldom_empty_and_cover_every_pair(op):
    samples = list(oracle.generate(op))
    assert all(sample.valid and not broken_by(sample) for sample in samples)
    drawn = (x for sample in samples for name, x in sample.tensors.items() if not sample.overload.tensors[name].derived)
    assert all(np.isfinite(x.astype(float)).all() for x in drawn)
    assert len({sample.signature for sample in samples}) == len(samples)
    for overload in OPS[op].overloads:
        own = [sample for sample in samples if sample.overload is overload]
        empties = np.cumsum([sample.empty for sample in own])
        assert (empties < 0.1 * np.arange(1, len(own) + 1)).all()
        assert bool(empties[-1]) == (overload.empty and overload.ranks.stop > 1)
        levels = {
            name: list(map(repr, spellings(option))) for name, option in overload.options.items() if not option.stated
        }
        levels |= {name: [True, False] for name, tensor in overload.tensors.items() if tensor.optional}
        levels["dtype"] = ["float16", "bfloat16", "float32", "float64"]
        rows = [settings(sample) for sample in own]
        for a, b in itertools.combinations(levels, 2) if not overload.rules else ():
            assert {(row[a], row[b]) for row in rows} == set(itertools.product(levels[a], levels[b]))


@pytest.mark.parametrize("op", OPS)
def test_each_invalid_sample_breaks_just_the_constraint_that_it_names(op):
    samples = list(oracle.generate(op, 40, valid=False))
    assert samples
    assert all(broken_by(sample) == [sample.breaks] for sample in samples)


def test_every_pair_that_a_rule_allows_is_covered_and_no_other():
    (overload,) = OPS["hardtanh"].overloads
    pairs = itertools.product(*(spellings(overload.options[name]) for name in ("min_val", "max_val")))
    allowed = {repr((a, b)) for a, b in pairs if not any(option_violations(overload, {"min_val": a, "max_val": b}))}
    assert {repr(tuple(sample.kwargs.values())) for sample in oracle.generate("hardtanh")} == allowed


def test_ranks_sizes_and_scalar_spellings_are_all_there():
    samples = list(oracle.generate("hardshrink.default"))
    shapes = [sample.args[0].shape for sample in samples]
    assert {len(shape) for shape in shapes} == set(range(7))
    assert {0, 1} < {size for shape in shapes for size in shape}
    assert {"True", "85", "0.0"} < {repr(sample.kwargs["lambd"]) for sample in samples}


def test_a_long_stream_repeats_nothing_and_keeps_probabilities_in_range():
    samples = list(oracle.generate("binary_cross_entropy_backward.default", 5000))
    assert len({sample.signature for sample in samples}) == 5000
    assert all(((x >= 0) & (x <= 1)).all() for sample in samples for x in sample.args[1:3])
    assert {sample.kwargs["reduction"] for sample in samples if sample.empty} == {0, 1, 2}
    weighted = [sample for sample in samples if "weight" in sample.tensors]
    assert {sample.tensors["weight"].shape == sample.args[1].shape for sample in weighted} == {True, False}


def test_a_stream_ends_when_its_signatures_do():
    op = Op("scalar", (Overload((Tensor("input"),), lambda input: input, ranks=range(1)),))
    assert len(list(oracle.generate(op, 100))) == 4


def test_every_kind_of_constraint_gets_broken():
    def named(op):
        return {sample.breaks for sample in oracle.generate(op, valid=False)}

    assert named("bce") == {
        *(f"{name}.{kind}" for name in ("input", "target", "weight") for kind in ("dtype", "domain")),
        *("target.shape", "weight.shape", "reduction.domain"),
    }
    assert {"input.rank", "input.size", "dim.domain"} <= named("glu")
    assert {"targets.domain", "input_lengths.domain", "log_probs.rank"} <= named("ctc_loss")
    assert "min_val <= max_val" in named("hardtanh")


def test_a_call_of_another_form_is_not_offered_as_invalid():
    for sample in oracle.generate("cross_entropy", valid=False):
        soft = sample.tensors["target"].dtype != np.int64 and sample.args[0].shape == sample.args[1].shape
        assert not (soft and sample.overload.label == "class indices")


def test_a_new_op_needs_nothing_but_its_spec():
    parameters = (
        Tensor("input", Interval(2, 3, above=True)),
        Option("low", 1, (2, 3), closed=True),
        Option("high", 3, (1, 2), closed=True),
    )
    rule = Rule("low < high", lambda low, high: low < high, {"low": 3})
    op = Op("narrow", (Overload(parameters, lambda input: input, rules=(rule,)),))
    samples = list(oracle.generate(op, dtype="bfloat16"))
    assert {tuple(sample.kwargs.values()) for sample in samples} == {(1, 2), (1, 3), (2, 3)}
    assert all((sample.args[0].astype(float) > 2).all() for sample in samples)
    assert "low < high" in {sample.breaks for sample in oracle.generate(op, valid=False)}


def test_samples_feed_torch_and_aten_directly():
    for sample in oracle.generate("cross_entropy", framework="torch"):
        assert F.cross_entropy(*sample.args, **sample.kwargs).shape == sample.shape
    for sample in oracle.generate("nll_loss_backward", framework="torch", dtype=torch.float32):
        assert torch.ops.aten.nll_loss_backward.default(*sample.args, **sample.kwargs).shape == sample.shape


def test_every_framework_gets_the_same_bits():
    for sample in oracle.generate("cross_entropy", 12, dtype="bfloat16"):
        in_torch, in_jax = sample.to("torch"), sample.to("jax")
        assert in_torch.args[0].dtype == torch.bfloat16 and isinstance(in_jax.args[0], jax.Array)
        assert in_torch.args[0].view(torch.int16).numpy().tobytes() == sample.args[0].tobytes()
        assert np.asarray(in_jax.args[0]).tobytes() == sample.args[0].tobytes()


def test_jax_never_gets_float64_that_it_would_round():
    with jax.enable_x64(False):
        assert "float64" not in {sample.dtype for sample in oracle.generate("relu", 30, framework="jax")}
        with pytest.raises(oracle.OracleError, match="jax_enable_x64"):
            oracle.generate("relu", dtype="float64", framework="jax")
    with jax.enable_x64(True):
        assert next(oracle.generate("relu", dtype="float64", framework="jax")).args[0].dtype == np.float64


def test_the_seed_decides_the_stream_and_samples_share_no_memory():
    def stream(seed):
        return [(each.signature, each.args[0].tobytes()) for each in oracle.generate("bce", 30, seed=seed)]

    assert stream(1) == stream(1) != stream(2)
    arrays = [x for valid in (True, False) for each in oracle.generate("bce", 30, valid=valid) for x in each.args]
    assert all(x.flags.owndata and x.flags.writeable for x in arrays)
    assert len(set(map(id, arrays))) == len(arrays)


def test_settings_can_be_pinned_and_omitted():
    samples = list(oracle.generate("bce_with_logits", set={"reduction": "sum"}, omit="weight,pos_weight"))
    assert {repr(sample.kwargs) for sample in samples} == {"{'reduction': 'sum'}"}
    assert {each.kwargs["approximate"] for each in oracle.generate("gelu", set={"approximate": "tanh"})} == {"tanh"}
    assert not any(each.kwargs for each in oracle.generate("gelu", omit="approximate"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": -1}, "count cannot be -1"),
        ({"framework": "pytorch"}, "did you mean 'torch'"),
        ({"dtype": "int8"}, "no dtype 'int8'"),
        ({"omit": "target"}, "no optional bce argument 'target'"),
        ({"set": {"reduction": "max"}}, "reduction must be"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_sample(arguments, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.generate("bce", **arguments)


def test_the_benchmark_prints_its_table(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "generator.py"))["main"](["24", "bce"])
    assert capsys.readouterr().out.count("| 8.3% | 0 |") == 2
