import numpy as np
import pytest

from oracle import define
from oracle.checks.sweep.ordinals import Ordinals
from oracle.checks.sweep.plan import SHARD, plan_sweep, size
from oracle.errors import OracleError
from oracle.run.request import Job
from oracle.spec.dtypes import DType

NARROW = [DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2, DType.FLOAT16, DType.BFLOAT16]


@pytest.mark.parametrize("dtype", NARROW)
def test_ordinals_name_every_pattern_once_and_in_order(dtype):
    ordinals = Ordinals(dtype)
    typed = ordinals.typed(ordinals.every)
    assert len(np.unique(typed.view(f"u{typed.itemsize}"))) == 256**typed.itemsize
    values = ordinals.values(ordinals.numbers)
    assert (values[1:] >= values[:-1]).all()
    assert len(values) == np.count_nonzero(~np.isnan(ordinals.values(ordinals.every)))
    assert ordinals.of(values).tolist() == list(ordinals.numbers)


@pytest.mark.parametrize(("dtype", "pairs"), [(DType.FLOAT32, False), (DType.FLOAT16, True), (DType.BFLOAT16, True)])
def test_shards_hold_all_2_to_the_32_points(dtype, pairs):
    op = define()(lambda input, target: input * target)
    sweep_plan = plan_sweep(Job(op, "torch", dtype, pins={} if pairs else {"target": 1}), [], pairs=pairs)
    shards = sweep_plan.shards()
    blocks = [block for shard in shards for block in shard]
    assert sum(map(size, blocks)) == sweep_plan.patterns == 2**32
    assert max(sum(map(size, shard)) for shard in shards) <= SHARD
    for first in {block[0] for block in blocks} if pairs else [None]:
        spans = sorted((block[-1] for block in blocks if first in (None, block[0])), key=lambda span: span.start)
        assert [span.start for span in spans[1:]] == [span.stop for span in spans[:-1]]


def test_a_range_s_ends_are_rounded_like_inputs():
    sweep_plan = plan_sweep(Job("hardshrink", "torch", DType.FLOAT32), ["0.1,0.1"], pairs=False)
    assert Ordinals(DType.FLOAT32).values(sweep_plan.asked[0]).tolist() == [float(np.float32(0.1))]


@pytest.mark.parametrize("text", ["1", "2,1", "a,b", "nan,1", "1,2,3", ""])
def test_a_range_that_is_none_is_refused(text):
    with pytest.raises(OracleError, match="is not a range"):
        plan_sweep(Job("hardshrink", "torch", DType.FLOAT32), [text], pairs=False)
