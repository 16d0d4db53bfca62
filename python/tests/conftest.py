import contextlib
import os

import pytest

# PyTorch's vectorized CPU kernels for functions such as sigmoid round the last elements of a tensor differently.
os.environ["ATEN_CPU_CAPABILITY"] = "default"


@pytest.fixture(autouse=True)
def prepare_torch(request):
    """Seeds PyTorch, makes a NotInvariantWarning an error, and turns on the reference mode if there is no GPU."""
    if not hasattr(request.module, "torch"):
        yield
        return
    import warnings

    import torch

    import gemm_bi.torch as bi

    torch.manual_seed(1)
    # With more threads, the gradient of an indexed CPU tensor is summed by atomics.
    torch.set_num_threads(1)
    mode = contextlib.nullcontext() if torch.cuda.is_available() else bi.reference_mode("sm_90")
    with mode, warnings.catch_warnings():
        warnings.simplefilter("error", bi.NotInvariantWarning)
        yield
        bi.disable()
