"""`compare --inputs`. The chunk is made small, so that small batches take the path of large ones."""

import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import oracle
from oracle.checks.inputs import batch, jobs


@pytest.fixture
def small_chunks(monkeypatch):
    for module in (batch, jobs):
        monkeypatch.setattr(module, "CHUNK", 8 * 600)


def logits(rows=40, classes=600):
    rng = np.random.default_rng(0)
    return {"input": 3 * rng.standard_normal((rows, classes), np.float32), "target": rng.integers(classes, size=rows)}


def naive(input, target):
    return (input.exp().sum(dim=1).log() - input.gather(1, target[:, None])[:, 0]).mean()


def failing(report, quantity="value"):
    return [each for each in report.result(quantity).findings if each.fails]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt", ".PT"])
def test_the_row_that_overflows_is_named_and_shrunk(tmp_path, run_snippet, suffix):
    tensors, path = logits(6, 5), tmp_path / f"batch{suffix}"
    tensors["input"][4, 2] = 120
    as_torch = {name: torch.from_numpy(array) for name, array in tensors.items()}
    savers = {".npz": lambda: np.savez(path, **tensors), ".safetensors": lambda: save_file(as_torch, path)}
    savers.get(suffix, lambda: torch.save(as_torch, path))()
    (finding,) = failing(oracle.compare("cross_entropy", naive, inputs=path))
    assert finding.index == (4,)
    assert finding.cause.startswith("row 4 of the batch")
    assert np.shape(finding.args["input"]) == (1, 2)
    assert run_snippet(finding.repro) == {"observed": np.inf, "exact": finding.exact}


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_bfloat16_is_judged_in_bfloat16(tmp_path, save):
    path = tmp_path / ("batch.pt" if save is torch.save else "batch.safetensors")
    save({"input": torch.tensor([1.0, -5.0], dtype=torch.bfloat16), "target": torch.tensor([1, 0])}, path)
    report = oracle.compare("bce_with_logits", backend="torch", inputs=path)
    assert report.result(dtype="bfloat16").findings[0].index == (1,)


def test_a_sound_function_passes_on_every_row(small_chunks):
    tensors = logits() | {"weight": np.linspace(0.5, 2, 600, dtype=np.float32), "ignore_index": 7}
    tensors["target"][8:19] = 7
    report = oracle.compare("cross_entropy", F.cross_entropy, inputs=tensors)
    assert report.passed
    assert [(each.points, each.uncovered) for each in report.results[:2]] == [(40, {}), (40, {})]


def test_one_bad_row_is_found_among_chunks(small_chunks):
    tensors = logits()
    tensors["input"][29, 444] = 120
    report = oracle.compare("cross_entropy", naive, inputs=tensors)
    for quantity in ("value", "grad:input"):
        (finding,) = failing(report, quantity)
        assert finding.index == (29,)
        assert np.size(finding.args["input"]) == 2


def test_a_fault_of_the_whole_reduction_alone_is_found(small_chunks, tmp_path, run_snippet):
    def drops_rows(input, target):
        losses = F.cross_entropy(input, target, reduction="none")
        return losses[: 32 if input.shape[1] > 100 else None].sum() / len(losses)

    np.savez(tmp_path / "batch.npz", **logits())
    (finding,) = failing(oracle.compare("cross_entropy", drops_rows, inputs=tmp_path / "batch.npz"))
    assert finding.needs == ("the whole batch",)
    assert finding.exact == pytest.approx(F.cross_entropy(*map(torch.tensor, logits().values())).item())
    assert run_snippet(finding.repro) == {"observed": finding.observed, "exact": finding.exact}


def test_the_copy_for_the_whole_call_is_let_go_before_the_chunks_are_judged(small_chunks, monkeypatch):
    copies, alive = [], []
    whole_case, judged = jobs.whole_case, jobs.Chunks.judged

    def watched(*arguments):
        case = whole_case(*arguments)
        copies.append(weakref.ref(case.arrays["input"].base))
        return case

    monkeypatch.setattr(jobs, "whole_case", watched)
    monkeypatch.setattr(jobs.Chunks, "judged", lambda chunks: alive.append(copies[0]() is not None) or judged(chunks))
    assert oracle.compare("cross_entropy", backend="jax", inputs=logits(16)).passed
    assert alive == [False]


def test_a_wrong_denominator_is_found(small_chunks):
    def counts_padding(input, target, reduction="mean"):
        losses = F.cross_entropy(input, target, reduction="none")
        return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]

    tensors = logits()
    tensors["target"][[11, 12]] = -100
    assert [each.sign for each in failing(oracle.compare("cross_entropy", counts_padding, inputs=tensors))] == [
        "denominator"
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_element_is_located_in_a_pointwise_batch(small_chunks, dtype):
    def unstable(input, target, pos_weight=None):
        positive = target if pos_weight is None else pos_weight * target
        return positive * (-input).exp().log1p() + (1 - target) * input.exp().log1p()

    tensors = {"input": np.zeros((3, 10, 600), dtype) + 0.5, "target": np.ones((3, 10, 600), bool)}
    tensors["input"][2, 9, 17] = -800
    report = oracle.compare("bce_with_logits", unstable, inputs=tensors | {"pos_weight": np.arange(600.0)})
    assert [each.index for each in failing(report)] == [(2, 9, 17)]
    assert ("errors below 2^-40" in report.result().uncovered) == (dtype is np.float64)


def test_a_nan_in_the_input_is_located_and_not_blamed_on_the_loss(small_chunks):
    tensors = logits()
    tensors["input"][33, 5] = np.nan
    report = oracle.compare("cross_entropy", F.cross_entropy, inputs=tensors)
    assert report.passed
    assert any(each.cause.startswith("row 33 of the batch: its input is already NaN") for each in report.findings)


def test_the_callers_tensors_are_left_alone(small_chunks):
    tensors = logits()
    report = oracle.compare(
        "cross_entropy", lambda x, y: F.cross_entropy(x.sub_(1), y), inputs=tensors, values_only=True
    )
    assert "mutation" in [each.sign for each in failing(report)]
    assert np.array_equal(tensors["input"], logits()["input"])


def test_other_keys_are_listed_and_can_be_named(cli, tmp_path):
    tensors = logits(3, 4)
    np.savez(tmp_path / "batch.npz", logits=tensors["input"], labels=tensors["target"], step=9)
    ran = cli("compare", "cross_entropy", "--inputs", tmp_path / "batch.npz")
    assert ran.code == 2
    assert "has the keys logits, labels, step, and cross_entropy needs input, target" in ran.err
    keys = {"input": "logits", "target": "labels"}
    assert oracle.compare("cross_entropy", backend="torch", inputs=tmp_path / "batch.npz", keys=keys).passed


class Note:
    """Unpickling it leaves a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("name", ["batch.npz", "batch.pt", "plain.pt", "plain.npz", "batch.pkl"])
def test_no_pickle_is_loaded(cli, tmp_path, name):
    content = {"input": Note(tmp_path / "loaded"), "target": np.zeros(1)}
    savers = {"batch.npz": lambda path: np.savez(path, **content), "batch.pt": lambda path: torch.save(content, path)}
    savers.get(name, lambda path: path.write_bytes(pickle.dumps(content, protocol=2)))(tmp_path / name)
    ran = cli("compare", "bce", "--inputs", tmp_path / name)
    assert (ran.code, len(ran.err.splitlines())) == (2, 1)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": np.array([0, 4, 1])}, "target must be integer in"),
        ({"target": np.array([0, 1])}, r"target \(2,\)\) does not fit"),
        ({"input": np.array([["a"]])}, "save real numbers"),
        ({"wieght": np.ones(4)}, "has the keys input, target, wieght"),
        ({"reduction": "median"}, "reduction must be"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(change, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.compare("cross_entropy", backend="torch", inputs=logits(3, 4) | change)


@pytest.mark.parametrize("name", ["batch.npz", "batch.safetensors", "batch.pt"])
def test_a_cut_off_file_is_refused(cli, tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04 and no more")
    ran = cli("compare", "bce", "--inputs", tmp_path / name)
    assert ran.code == 2
    assert "is not a whole" in ran.err
