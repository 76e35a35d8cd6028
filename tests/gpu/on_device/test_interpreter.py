"""The interpreter must fail where a GPU would, or the other tests prove less than they seem to."""

import pytest
import torch

from embank_kernels import gpu
from embank_kernels.formats import FP32
from harness.gpu.target import ON_GPU


@pytest.mark.skipif(ON_GPU, reason="it would take the other tests' context with it")
def test_a_misaligned_row_is_refused():
    rows, out = torch.ones(8), torch.zeros(1, 2)
    gpu.gather(torch.tensor([rows.data_ptr() + 8]), FP32, out)
    assert out.tolist() == [[1, 1]]
    with pytest.raises(Exception, match="misaligned access of 8 bytes"):
        gpu.gather(torch.tensor([rows.data_ptr() + 4]), FP32, out)
