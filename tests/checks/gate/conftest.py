import pytest

LOSSES = """
import torch
import torch.nn.functional as F


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return {value}

    @staticmethod
    def backward(ctx, incoming):
        x, y = ctx.saved_tensors
        slope = x.sigmoid() - y
        with torch.no_grad():
            return incoming * ({slope}), None


fused_bce = Fused.apply
"""
CONFIG = '[[tool.oracle.check]]\nop = "bce_with_logits"\nimpl = "losses.py:fused_bce"\ndtype = "float32"\n'


class Repository:
    def __init__(self, root):
        self.root, self.config, self.baseline = root, root / "pyproject.toml", root / "oracle-baseline.json"
        (root / ".git").mkdir()
        self.config.write_text(CONFIG)
        self.write()

    def write(self, slope="slope", value='F.binary_cross_entropy_with_logits(x, y, reduction="none")'):
        (self.root / "losses.py").write_text(LOSSES.format(slope=slope, value=value))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A user's repository with one sound kernel, as the current folder."""
    monkeypatch.chdir(tmp_path)
    return Repository(tmp_path)
