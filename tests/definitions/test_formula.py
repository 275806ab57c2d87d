import math
import textwrap

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mpmath import exp, log, mp, mpf, pi, sqrt

import oracle
from oracle import OracleError, Verdict
from oracle.expect.exact_truth import exact_truth
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE


@oracle.define(input=oracle.relative_to("target"))
def charbonnier(input, target, eps=1e-3):
    return sqrt((input - target) ** 2 + eps**2)


@oracle.define(q=oracle.Interval(0, 1))
def pinball(pred, y, q=0.75):
    return max(q * (y - pred), (q - 1) * (y - pred))


@oracle.define(landmarks=lambda c: (-c, c), c=oracle.POSITIVE)
def tukey(x, c=4.5):
    if abs(x) <= c:
        return c**2 / 6 * (1 - (1 - (x / c) ** 2) ** 3)
    return c**2 / 6


@oracle.define(logits=oracle.LOGITS, target=oracle.Classes(), gamma=(0, 0.5))
def focal(logits, target, gamma=2.0):
    p = exp(logits[target]) / mpmath.fsum(exp(z) for z in logits)
    return -((1 - p) ** gamma) * log(p)


@oracle.define(rate=oracle.POSITIVE, k=oracle.NON_NEGATIVE)
def poisson(rate, k):
    return rate - k * log(rate) + mpmath.loggamma(k + 1)


@oracle.define(reduction=False)
def gumbel_cdf(x):
    return mp.exp(-mp.exp(-x))


def torch_focal(logits, target, gamma=2.0):
    log_p = torch.log_softmax(logits, -1).gather(-1, target[..., None])[..., 0]
    return -((-torch.expm1(log_p)) ** gamma) * log_p


def torch_tukey(x, c=4.5):
    return c * c / 6 * (1 - (1 - (x.clamp(-c, c) / c) ** 2) ** 3)


def failing(report):
    return [finding for finding in report.findings if finding.fails]


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (charbonnier, lambda input, target, eps=1e-3: torch.hypot(input - target, torch.full_like(input, eps))),
        (pinball, lambda pred, y, q=0.75: torch.maximum(q * (y - pred), (q - 1) * (y - pred))),
        (tukey, torch_tukey),
        (poisson, lambda rate, k: rate - torch.xlogy(k, rate) + torch.lgamma(k + 1)),
        (gumbel_cdf, lambda x: torch.exp(-torch.exp(-x.clamp(min=-10)))),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_sound_implementation_passes_with_every_point_settled(op, function):
    report = oracle.compare(op, function, dtype="float32")
    assert (report.exit_code, failing(report)) == (0, [])
    assert min(result.points for result in report.results) > 1000


def test_the_nan_of_a_fractional_focus_is_found_though_one_minus_p_cancels_at_any_precision():
    report = oracle.compare(focal, torch_focal, dtype="float32")
    assert {finding.args["gamma"] for finding in failing(report) if not finding.extreme} == {0.5}
    assert not any(result.unsettled for result in report.results)


def test_a_threshold_is_tried_where_its_option_moves_it():
    def fixed_threshold(x, c=4.5):
        return c * c / 6 * (1 - (1 - (x.clamp(-4.5, 4.5) / c) ** 2) ** 3)

    findings = failing(oracle.compare(tukey, fixed_threshold, dtype="float32", values_only=True))
    assert findings and all("c" in finding.needs for finding in findings)


def test_a_declared_distance_exposes_cancellation_under_an_offset():
    @oracle.define(input=oracle.relative_to("target", oracle.Interval(-1e6, 1e6)), target=oracle.Interval(-1e6, 1e6))
    def square(input, target):
        return (input - target) ** 2

    report = oracle.compare(square, lambda x, y: x * x - 2 * x * y + y * y, dtype="float32", values_only=True)
    assert "common-offset" in {finding.sign for finding in failing(report)}


def test_a_jax_reference_only_makes_the_check_denser():
    def formula(x):
        return log(1 + exp(x))

    plain, dense = (
        oracle.compare(oracle.define(reference=reference)(formula), lambda x: F.softplus(x), dtype="float32")
        for reference in (None, lambda x: jax.nn.softplus(x))
    )
    assert plain.passed and dense.passed
    assert dense.results[0].points > 10 * plain.results[0].points


def test_a_wrong_reference_accuses_nobody():
    op = oracle.define(reference=lambda x: jnp.abs(x) + 1, reduction=False)(lambda x: 2 * x)
    assert oracle.compare(op, lambda x: x + x, dtype="bfloat16", values_only=True, framework="torch").passed


def third(x, share=mpf(1) / 4):  # noqa: B008
    return x * mpf(1) / 3 * share


def imports_inside(x):
    import mpmath as m
    from mpmath import atan

    with m.workdps(30):
        return atan(x) * m.euler / pi


SPELLINGS = {
    "helper": lambda x: third(x),
    "decimal": lambda x: mpf("0.1") * x**3,
    "imports_inside": imports_inside,
    "trigonometric": lambda x: mp.sin(x) + mp.tan(x) + mp.asin(x) * mp.acos(x) + mp.atan(x),
    "hyperbolic": lambda x: mp.asinh(x) + mp.atanh(x) + mp.acosh(1 + x) + mp.sech(x) + mp.coth(x),
    "gamma": lambda x: mp.gamma(x) + mp.digamma(x) + mp.beta(x, 2 * x) + mp.binomial(5, x) + mp.factorial(x),
    "normal": lambda x: mp.ncdf(x, 1, 2) * mp.npdf(x, sigma=3) + mp.erfinv(x),
    "bessel": lambda x: log(mp.besseli(0, x)) + mp.besselk(1, x) + mp.besselj(2, x),
    "bessel_order": lambda x: mp.besseli(x, 2),
    "numerical": lambda x: mp.zeta(x) + mp.e1(x),
    "lambert": lambda x: mp.lambertw(x),
    "roots": lambda x: mp.cbrt(x) + mp.root(x, 5) + mp.hypot(x, 2) + log(x, 2) + mp.norm([x, 1, -2], 3),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_formula_means_what_it_means_in_mpmath_itself(name):
    formula, before = SPELLINGS[name], mp.prec
    found = oracle.eval(oracle.define(formula), x=0.375).reference
    assert mp.prec == before
    with mp.workdps(40):
        step = mpf(10) ** -7
        below, at, above = (formula(mpf(0.375) + way * step) for way in (-1, 0, 1))
        expected = [at, (above - below) / (2 * step), (above - 2 * at + below) / step**2]
    np.testing.assert_allclose([*found.values()], np.array(expected, float), rtol=1e-11, atol=1e-15)


def test_a_numerical_derivative_does_not_step_across_a_pole_at_zero():
    op = oracle.define(x=oracle.POSITIVE)(lambda x: mpmath.e1(x))
    assert oracle.eval(op, x=1e-100).reference["grad:x"] == pytest.approx(-1e100, rel=1e-14)


def test_rows_are_lists_and_may_be_returned():
    @oracle.define(x=oracle.row(), returns_row=True)
    def less_the_best_other(x):
        return [x[i] - max(x[:i] + x[i + 1 :], default=0) for i in range(len(x))]

    assert oracle.eval(less_the_best_other, x=[[1, 5, 3]]).reference["value"].tolist() == [[-4, 2, -2]]


def test_a_formula_that_raises_only_after_a_doubtful_comparison_is_run_again():
    @oracle.define(x=oracle.row(), returns_row=True)
    def sparsemax(x):
        z = sorted(x, reverse=True)
        k = max(k for k in range(1, len(z) + 1) if 1 + k * z[k - 1] > sum(z[:k]))
        return [max(each - (sum(z[:k]) - 1) / k, 0) for each in x]

    assert oracle.eval(sparsemax, x=[[1e300, 0], [0.5, 0]]).reference["value"].tolist() == [[1, 0], [0.75, 0.25]]
    units = case_from(sparsemax, {"x": [1e30, 0]}, DType.FLOAT32).units
    assert exact_truth(units, [VALUE], DType.FLOAT32)[VALUE].value.tolist() == [[1, 0]]


def test_options_may_be_integers_flags_words_and_optional_tensors():
    @oracle.define(mode=("cube",), open_offset=oracle.REAL)
    def mixed(x, open_offset=None, weight=None, terms: int = 2, negate=False, mode="square"):
        total = sum(x + (0 if open_offset is None else open_offset) for _ in range(terms)) ** (
            2 if mode == "square" else 3
        )
        return (-total if negate else total) * (1 if weight is None else weight)

    assert oracle.eval(mixed, x=1).reference["value"] == 4
    assert (
        oracle.eval(mixed, x=1, open_offset=1, weight=2, terms=3, negate=True, mode="cube").reference["value"] == -432
    )


@pytest.mark.parametrize("formula", [lambda x: log(1 - 1 / (1 + exp(-x))), lambda x: log(x)], ids=["cancels", "domain"])
def test_points_without_a_result_are_never_passed(formula):
    def sound(x):
        return F.logsigmoid(-x) if "exp" in formula.__code__.co_names else x.log()

    report = oracle.compare(oracle.define(formula), sound, dtype="float16", values_only=True)
    assert report.exit_code == 2 and "narrow its domains" in report.problem
    assert report.verdict is not Verdict.WRONG


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        (lambda x: x, {"y": oracle.REAL}, "no parameter of <lambda> called 'y'"),
        (lambda x: x, {"x": (0, 1)}, "x is a tensor; give it a domain"),
        (lambda x=1.0: x, {}, "first parameter is its input"),
        (lambda x, reduction="mean": x, {}, "drop its `reduction`"),
        (lambda *xs: xs[0], {}, "give each parameter a name"),
        (lambda x, a=2.0: x, {"a": 3}, "give it the values to try"),
        (lambda x, a=2.0: x, {"a": oracle.PROBABILITY}, "a=2 is outside"),
        (lambda x, a=2.0: x, {"landmarks": lambda b: [b]}, "landmarks called 'b'"),
        (lambda x, y: x, {"x": oracle.relative_to("z")}, "no tensor 'z'"),
        (lambda x: math.exp(x), {}, "use mpmath's functions"),
        (lambda x: mpmath.floor(x), {}, "cannot be differentiated"),
        (lambda x: mpmath.softplus(x), {}, "softplus"),
        (lambda x, n=2: sum(x for _ in range(n)), {}, "annotate an option with `int`"),
        (lambda x: sum(x), {}, "declare it as oracle.row"),
        (lambda x: None, {}, "must return a number"),
        (lambda x: [x, x], {}, "returns_row"),
    ],
)
def test_a_mistake_in_a_definition_is_named_with_its_remedy(formula, settings, message):
    with pytest.raises(OracleError, match=message):
        oracle.eval(oracle.define(**settings)(formula), x=1.0)


FILES = {
    "shapes.py": """
        from mpmath import exp, log

        def softplus(x):
            return log(1 + exp(x))
        """,
    "own.py": """
        import oracle
        import shapes

        @oracle.define(target=oracle.HARD_LABEL)
        def margin(input, target, m=0.5):
            "softplus(m - x) for a positive, and softplus(x) for a negative"
            return shapes.softplus(m - input if target == 1 else input)

        def plain(input):
            return input
        """,
    "kernel.py": """
        import numpy as np

        def margin(input, target, m=0.5):
            return np.log1p(np.exp(np.where(target == 1, m - input, input)))
        """,
    "pyproject.toml": """
        [[tool.oracle.check]]
        op = "own.py:margin"
        impl = "kernel.py:margin"
        dtype = "float16"
        """,
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.chdir(tmp_path)


def test_a_file_is_shown_evaluated_and_sampled(cli, project):
    assert "softplus(m - x) for a positive" in cli("show", "own.py:margin").out
    ran = cli("eval", "own.py:margin", "input=0.5", "target=1", "--json", "-")
    assert ran.json["reference"] == {"value": math.log(2), "grad:input": -0.5, "hess:input": 0.25}
    assert len(list(oracle.generate("own.py:margin", 12))) == 12


@pytest.mark.parametrize("command", ["compare", "sweep"])
def test_the_commands_find_an_overflow_in_worker_processes(cli, project, command):
    narrow = ["--range", "8,16", "--set", "target=0"] * (command == "sweep")
    ran = cli(command, "own.py:margin", "--impl", "kernel.py:margin", "--dtype", "float16", *narrow, "--json", "-")
    assert ran.code == 1, ran.err
    assert "overflow" in {finding["sign"] for result in ran.json["results"] for finding in result["findings"]}


def test_the_gate_and_calibration_take_a_file(cli, project):
    assert [cli("gate", *flags).code for flags in ([], ["--update"], [])] == [1, 0, 0]
    assert cli("calibrate", "own.py:margin", "--impl", "kernel.py:margin", "--dtype", "float32").code == 0


def test_the_object_is_swept_and_calibrated():
    assert oracle.sweep(tukey, torch_tukey, dtype="bfloat16", range=(1, 8)).passed
    assert oracle.calibrate(tukey, torch_tukey, dtype="float32").exit_code == 0


def test_a_misuse_gets_one_line(cli, project):
    ran, message = cli("compare", "own.py:margin"), "--impl"
    assert ran.code == 2 and message in ran.err


@oracle.define(slopes=oracle.shared(), width=2)
def weighted_square(x, slopes):
    return sum(slope * each**2 for slope, each in zip(slopes, x, strict=True))


def test_a_shared_tensor_gets_the_sum_of_its_rows_gradients_and_a_row_keeps_its_width():
    exact = oracle.eval(weighted_square, x=[[1, 2], [3, 4]], slopes=[1, 1], reduction="sum")
    assert exact.reference["grad:slopes"].tolist() == [10, 20]
    with pytest.raises(oracle.OracleError, match=r"x must have the shape \(1, 2\)"):
        oracle.eval(weighted_square, x=[[1, 2, 3]], slopes=[1, 1, 1])

    def unrolled(x, slopes):
        first, second = x.unbind(-1)
        return slopes[0] * first * first + slopes[1].detach() * second * second

    report = oracle.compare(weighted_square, unrolled, dtype="float32", order=1)
    assert {finding.quantity for finding in failing(report)} == {"grad:slopes", "jvp:slopes"}
