"""The measure that the GPU's tests and benchmarks/gpu/agreement.py rest on. These need no GPU."""

import pytest
import torch

from benchmarks.gpu.agreement import PLAIN, SIDES, distance, gaps
from benchmarks.gpu.cases import Shape

SHORT = Shape(16, 3, 70, 70, tuple(range(3, 20)))


def test_distance_is_a_share_of_the_whole_norm():
    theirs = [torch.tensor([3.0, 0.0]), torch.tensor([[4.0]])]
    assert distance([torch.tensor([3.0, 1.0]), torch.tensor([[4.0]])], theirs) == pytest.approx(1 / 5)


@pytest.mark.parametrize("arch", ["msdf", "cls"])
def test_the_gaps_come_from_precision_alone(encoder, arch):
    found = gaps(encoder, SHORT, arch, {"plain again": PLAIN, "autocast": SIDES["autocast"]})
    assert max(found["plain again"].values()) < 1e-4 < min(found["autocast"].values())
