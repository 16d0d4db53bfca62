"""Unmodified PyTorch under LD_PRELOAD of the cuBLAS interposer. Run as a script, this file is that PyTorch program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

LIBRARY = Path(os.environ.get("GEMM_BI_CUBLAS_LIBRARY", Path(__file__).with_name("libgemm_bi_cublas.so")))
TOKEN_COUNTS = [1, 2, 17, 128, 513]
# For each float case, its type and gemm-bi's mode.
FLOAT_CASES = {
    "bf16": (torch.bfloat16, "tensor"),
    "f16": (torch.float16, "tensor"),
    "f32": (torch.float32, "strict"),
    "tf32": (torch.float32, "tf32"),
    "f64": (torch.float64, "strict"),
}
CASES = [*FLOAT_CASES, "quantized"]

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="GEMM_BI_CUBLAS_LIBRARY names no interposer")


def generate_layer(dtype):
    generator = torch.Generator().manual_seed(1)
    shapes = [(max(TOKEN_COUNTS), 2048), (1024, 2048), (1024,), (max(TOKEN_COUNTS), 1024)]
    return [torch.randn(shape, generator=generator).to("cuda", dtype) for shape in shapes]


def list_float_calls(dtype, math):
    """For each kind of call, stock PyTorch's on some number of tokens, and the native API's on all of them."""
    x, weight, bias, dy = generate_layer(dtype)
    linear = torch.nn.functional.linear

    def compute_input_gradient(count):
        tokens = x[:count].clone().requires_grad_()
        return torch.autograd.grad(linear(tokens, weight), tokens, dy[:count])[0]

    def run_native_linear(bi):
        return bi.linear(x, weight, math=math)

    # PyTorch turns TF32 off for a GEMV.
    mv_math = "strict" if math == "tf32" else math

    return {
        "linear": (lambda count: linear(x[:count], weight), run_native_linear),
        "bmm": (lambda count: torch.bmm(x[:count, None], weight.T.expand(count, -1, -1))[:, 0], run_native_linear),
        "mv": (lambda count: torch.mv(weight, x[0])[None], lambda bi: bi.linear(x, weight, math=mv_math)),
        "bias": (lambda count: linear(x[:count], weight, bias), lambda bi: bi.linear(x, weight, bias, math=math)),
        "relu": (
            lambda count: torch._addmm_activation(bias, x[:count], weight.T),
            lambda bi: bi.linear(x, weight, bias, math=math, activation="relu"),
        ),
        "gelu": (
            lambda count: torch._addmm_activation(bias, x[:count], weight.T, use_gelu=True),
            lambda bi: bi.linear(x, weight, bias, math=math, activation="gelu_tanh"),
        ),
        "input_gradient": (compute_input_gradient, lambda bi: bi.mm(dy, weight, math=math)),
    }


def list_quantized_calls():
    x, weight, bias, _ = generate_layer(torch.bfloat16)
    x_int8, weight_int8 = [(30 * tensor).clamp(-127, 127).to(torch.int8) for tensor in (x, weight)]
    # PyTorch requires more than 16 rows of int8.
    int8_call = (
        lambda count: torch._int_mm(x_int8[: max(count, 17)], weight_int8.T),
        lambda bi: bi.scaled_mm(x_int8, weight_int8.T, out_dtype=torch.int32),
    )
    if torch.cuda.get_device_capability() < (8, 9):
        return {"int8": int8_call}
    x_fp8, weight_fp8 = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    scales = [torch.tensor(scale, device="cuda") for scale in (0.3, 1.7)]
    fp8_call = (
        lambda count: torch._scaled_mm(x_fp8[:count], weight_fp8.T, *scales, bias, out_dtype=torch.bfloat16),
        lambda bi: bi.scaled_mm(x_fp8, weight_fp8.T, *scales, bias, out_dtype=torch.bfloat16),
    )
    return {"int8": int8_call, "fp8": fp8_call}


def list_calls(case):
    return list_float_calls(*FLOAT_CASES[case]) if case in FLOAT_CASES else list_quantized_calls()


def write_results(case, path):
    """Saves each call's outputs at each batch size and from a graph, and the names of the kernels that ran."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case == "tf32" else "ieee"
    calls = {name: run_stock for name, (run_stock, _) in list_calls(case).items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        eager = {name: [run(count).cpu() for count in TOKEN_COUNTS] for name, run in calls.items()}
    kernels = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = {name: run(max(TOKEN_COUNTS)) for name, run in calls.items()}
    graph.replay()
    replayed = {name: output.cpu() for name, output in captured.items()}
    torch.save({"eager": eager, "replayed": replayed, "kernels": sorted(kernels)}, path)


def run_preloaded(arguments, **variables):
    # LD_PRELOAD cannot hold a path with a space.
    search_path = os.pathsep.join(filter(None, [str(LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_PRELOAD": LIBRARY.name, "LD_LIBRARY_PATH": search_path} | variables
    subprocess.run([sys.executable, *arguments], env=environment, check=True, timeout=600)


@pytest.fixture(scope="module", params=CASES)
def results(request, tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    path = tmp_path_factory.mktemp("preload") / "results.pt"
    run_preloaded([__file__, request.param, path], GEMM_BI_CUBLAS_STRICT="1")
    return {"case": request.param, **torch.load(path)}


def list_mismatches(outputs_by_call, expected_by_call):
    """Lists the name and row count of each output whose rows differ from the first rows of the expected one."""
    return [
        (name, len(output))
        for name, outputs in outputs_by_call.items()
        for output in outputs
        if not torch.equal(output, expected_by_call[name][: len(output)])
    ]


def test_pytorch_binds_every_gemm_to_the_interposer(tmp_path):
    """The dynamic linker's own log shows this, so it needs no GPU."""
    library = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    if not library.exists():
        pytest.skip("this PyTorch has no CUDA")
    program = f"import ctypes; ctypes.CDLL({str(library)!r})"
    run_preloaded(["-c", program], LD_BIND_NOW="1", LD_DEBUG="bindings", LD_DEBUG_OUTPUT=str(tmp_path / "bindings"))
    log = "".join(path.read_text() for path in tmp_path.glob("bindings.*"))
    bindings = re.findall(r"libtorch_cuda\.so \[0\] to (.*) \[0\]: normal symbol `(cublas\w+)'", log)
    is_interposed = {symbol: LIBRARY.name in target for target, symbol in bindings}
    assert is_interposed["cublasGemmEx"] and is_interposed["cublasSetWorkspace_v2"]
    assert not is_interposed["cublasCreate_v2"]
    gemms = [symbol for symbol in is_interposed if re.search("[gG]em[mv]|LtMatmul$", symbol)]
    assert [symbol for symbol in gemms if not is_interposed[symbol]] == []


def test_a_row_has_the_same_bits_at_every_batch_size_and_in_a_graph(results):
    assert list_mismatches(results["eager"], results["replayed"]) == []


def test_a_row_has_the_native_bits(results):
    bi = pytest.importorskip("gemm_bi.torch")
    expected = {name: run_native(bi).cpu() for name, (_, run_native) in list_calls(results["case"]).items()}
    assert list_mismatches(results["eager"], expected) == []


def test_the_profiler_shows_no_cublas_kernel(results):
    assert any("gbi" in kernel for kernel in results["kernels"])
    assert [kernel for kernel in results["kernels"] if not re.search("gbi|at::native|^Mem(cpy|set)", kernel)] == []


if __name__ == "__main__":
    write_results(*sys.argv[1:])
