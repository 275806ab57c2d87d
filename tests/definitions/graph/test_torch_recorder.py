"""Recorded torch functions against torch itself in float64."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from oracle.errors import OracleError
from tests.definitions.graph.evaluating import cotangent_for, evaluated

NAMES = """
add sub rsub mul div neg abs sign sgn pow float_power square sqrt rsqrt reciprocal lerp addcmul addcdiv hypot
floor ceil round trunc frac floor_divide remainder fmod
exp exp2 expm1 log log2 log10 log1p logaddexp xlogy special.xlog1py special.entr logit sigmoid
sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma polygamma special.ndtr
eq ne lt le gt ge isnan isinf isfinite isclose nan_to_num logical_and logical_or logical_xor logical_not
where masked_fill maximum minimum clamp clamp_min clamp_max
sum nansum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp linalg.vector_norm norm
count_nonzero cumsum cumprod logcumsumexp sort argsort topk
mm bmm mv dot matmul addmm baddbmm outer einsum trace nn.functional.linear nn.functional.conv1d nn.functional.conv2d
cat stack flip roll repeat tile repeat_interleave tril triu diag diag_embed diagonal constant_pad_nd nn.functional.pad
gather index_select take take_along_dim masked_select __getitem__ nn.functional.embedding
scatter scatter_add index_add index_put index_copy index_fill masked_scatter
view reshape permute transpose expand squeeze unsqueeze narrow select split chunk unbind unfold flatten clone
softmax log_softmax nn.functional.layer_norm nn.functional.rms_norm nn.functional.group_norm nn.functional.normalize
nn.functional.scaled_dot_product_attention nn.functional.cosine_similarity nn.functional.pairwise_distance
""".split()  # noqa: SIM905
#: So many samples of each, spread over all that OpInfo has.
SAMPLES = 4


def assert_matches_torch(function, tensors, *, exact):
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in tensors]
    expected = function(*(x.clone() for x in leaves))
    value, slopes, tied = evaluated(function, "torch", [x.detach().numpy() for x in tensors], exact=exact)
    # Where torch has NaN, the meaning may still be a limit, such as 0 log 0.
    known = ~expected.detach().isnan().numpy()
    np.testing.assert_allclose(value[known], expected.detach().numpy()[known], rtol=1e-9, atol=1e-11)
    if (
        expected.requires_grad
        and expected.isfinite().all()
        and not tied
        and "NotImplemented" not in expected.grad_fn.name()
    ):
        reals = [x for x in leaves if x.requires_grad]
        seed = torch.tensor(cotangent_for(expected.shape))
        for ours, theirs in zip(
            slopes, torch.autograd.grad(expected, reals, seed, materialize_grads=True), strict=True
        ):
            finite = theirs.isfinite().numpy(force=True)
            np.testing.assert_allclose(ours[finite], theirs.numpy(force=True)[finite], rtol=1e-7, atol=1e-9)


def calls(info):
    """Functions of tensors alone that return one tensor, each with its tensors."""
    torch.manual_seed(0)
    samples = [
        sample
        for sample in itertools.islice(info.sample_inputs("cpu", torch.float64), 60)
        if not any(
            sample.kwargs.get(key) for key in ("dropout_p", "max_norm", "scale_grad_by_freq", "sparse", "reduce")
        )
        and not {"dtype", "padding_idx"} & set(sample.kwargs)
    ]
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if not all(0 < leaves[place].numel() <= 2000 for place in places):
            continue

        def function(*tensors, leaves=leaves, places=places, structure=structure):
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = pytree.tree_unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
            results = pytree.tree_leaves(info.op(*args, **kwargs))
            return results[0] if len(results) == 1 else torch.cat([x.double().flatten() for x in results])

        yield function, [leaves[place] for place in places]


@pytest.mark.parametrize("name", NAMES)
def test_each_operation_matches_torch_on_opinfo_samples(name):
    # Rounding to some decimals is not among the primitives.
    infos = [info for info in op_db if info.name == name and "decimals" not in info.variant_test_name]
    found = [call for info in infos if info.variant_test_name != "nuc" for call in calls(info)]
    assert found
    for function, tensors in found:
        assert_matches_torch(function, tensors, exact=False)
    function, tensors = min(found, key=lambda call: abs(call[1][0].numel() - 10))
    assert_matches_torch(function, tensors, exact=True)


def written_through_views(x, y):
    z = torch.empty_like(x)
    z[:, :2] = x[:, 1:].exp()
    z[:, 2] = y[:, 0]
    row = z[0]
    z.t()[1].mul_(y[:, 1])
    z += 1
    return z * row


def with_hidden_steps(x, y):
    with torch.no_grad():
        scale = y.abs().sum()
    z = x * 2
    z.data.clamp_(-1, 1)
    return z * scale + (x - x.detach()) * y.data


def with_branches(x, y):
    logged = x.mean().item()
    assert logged == logged
    kept = x[y > 0]
    return kept.sum() * y.max().item() if len(kept) and (x < 9).all() else x.sum() + sum(y.argmax(1).tolist())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("function", [written_through_views, with_hidden_steps, with_branches])
def test_views_writes_and_branches_mean_what_they_do_in_torch(function, exact):
    x, y = torch.randn(2, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_matches_torch(function, [x, y], exact=exact)


def test_a_custom_backward_is_no_part_of_the_meaning():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.detach() * x

        @staticmethod
        def backward(ctx, grad):
            return -grad

    _, (slope,), _ = evaluated(Square.apply, "torch", [np.array(3.0)], exact=True)
    assert slope == 6 * cotangent_for(())


def test_casts_between_floats_mean_nothing():
    assert evaluated(lambda x: x.bfloat16().float(), "torch", [np.array(0.1)], exact=True)[0] == 0.1


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: F.dropout(x, 0.5), r"aten.bernoulli_ at \S*test_torch_recorder.py:\d+ is random"),
        (lambda x: torch.linalg.inv(x), r"aten.linalg_inv_ex at \S*test_torch_recorder.py:\d+ is not among"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), r"Tensor.numpy at \S*test_torch_recorder.py:\d+ takes"),
        (lambda x: x.data_ptr(), "raw kernel"),
    ],
)
def test_anything_else_is_refused_with_its_name_and_line(function, named):
    with pytest.raises(OracleError, match=named):
        evaluated(function, "torch", [np.eye(2)], exact=False)


def test_a_step_that_the_output_does_not_need_may_be_anything():
    assert evaluated(lambda x: (torch.rand_like(x), x + 1)[1], "torch", [np.array(1.0)], exact=True)[0] == 2
