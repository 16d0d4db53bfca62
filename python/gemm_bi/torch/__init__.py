"""Batch invariance for PyTorch: a row's result has the same bits whatever batch it is in."""

from gemm_bi.torch._overrides.fallback import NotInvariantError, NotInvariantWarning
from gemm_bi.torch.diagnosis import InvarianceReport, check_invariance
from gemm_bi.torch.feed_forward import gated_linear, gated_mlp, mlp
from gemm_bi.torch.functional import bmm, fingerprint, grouped_mm, linear, mm, scaled_mm, semiring_mm
from gemm_bi.torch.mode import disable, enable, enabled, is_enabled, reference_mode
from gemm_bi.torch.modules import Linear, convert
from gemm_bi.torch.parallel import RowParallelLinear
from gemm_bi.torch.quantized import QuantizedLinear
from gemm_bi.torch.tuning import TunedBucket, tune

__all__ = [
    "InvarianceReport",
    "Linear",
    "NotInvariantError",
    "NotInvariantWarning",
    "QuantizedLinear",
    "RowParallelLinear",
    "TunedBucket",
    "bmm",
    "check_invariance",
    "convert",
    "disable",
    "enable",
    "enabled",
    "fingerprint",
    "gated_linear",
    "gated_mlp",
    "grouped_mm",
    "is_enabled",
    "linear",
    "mlp",
    "mm",
    "reference_mode",
    "scaled_mm",
    "semiring_mm",
    "tune",
]
