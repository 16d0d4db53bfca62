//! Compiles the few kernels that the tests, benchmarks and examples define themselves.

#[path = "gemm-bi-sys/build/nvcc.rs"]
mod nvcc;

const SOURCES: [&str; 5] = [
    "harness/kernels.cu",
    "harness/swiglu.cu",
    "harness/fragments.cu",
    "harness/weight_fragments.cu",
    "examples/mlp/kernels.cu",
];

fn main() {
    if !cfg!(feature = "cuda") {
        return;
    }
    nvcc::run_build_script(|| {
        for input in SOURCES.iter().chain(&["csrc/include", "csrc/ptx", "csrc/common"]) {
            println!("cargo::rerun-if-changed={input}");
        }
        let nvcc = nvcc::Nvcc::find()?;
        let flags = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90,code=sm_90"];
        let compile = |source: &&str| nvcc.compile(source.as_ref(), "csrc".as_ref(), &flags.map(String::from));
        nvcc::archive("gemm_bi_harness", &SOURCES.iter().map(compile).collect::<Result<Vec<_>, _>>()?)
    });
}
