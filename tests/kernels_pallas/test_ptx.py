"""The PTX emulator must refuse what a GPU would fault on, or passing under it would prove nothing."""

import numpy as np
import pytest

from . import ptx

SWAP_PAIRS = """
{
    ld.param.b64 %rd1, [kernel_param_0];
    mul.wide.u32 %rd2, %tid.x, 8;
    add.s64 %rd3, %rd1, %rd2;
    ld.global.v2.b32 {%r1, %r2}, [%rd3+OFFSET];
    st.global.v2.b32 [%rd3], {%r2, %r1};
    ret;
}
"""


def run(offset):
    numbers = np.arange(2 * ptx.THREADS, dtype=np.int32)
    machine = ptx.Machine([0], [numbers.view(np.uint8)], blocks=1, cluster=1, shared_bytes=0)
    machine.run(SWAP_PAIRS.replace("OFFSET", str(offset)))
    return numbers


def test_each_thread_moves_its_own_vector():
    np.testing.assert_array_equal(run(0), np.arange(2 * ptx.THREADS) ^ 1)


@pytest.mark.parametrize(("offset", "fault"), [(4, "misaligned"), (8, "out of bounds")])
def test_a_faulting_access_is_refused(offset, fault):
    with pytest.raises(AssertionError, match=fault):
        run(offset)
