//! The reference's tensor-core model against results captured on real GPUs by Faizan A. Khattak and
//! Mantas Mikaitis. `docs/testing.md` gives the format. Ignored unless `GEMM_BI_VECTORS` names their directory.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gemm_bi::Generation::{self, Ampere, Blackwell, Hopper};
use gemm_bi::reference::TensorCore;
use gemm_bi::reference::TensorInput::{self, Bf16, E4m3, E5m2, F16, Tf32};
use libtest_mimic::{Arguments, Failed, Trial};

const VECTOR_SETS: [(&str, Generation, TensorInput, usize); 16] = [
    ("a100", Ampere, Bf16, 8),
    ("a100", Ampere, F16, 8),
    ("a100", Ampere, Tf32, 4),
    ("ada", Ampere, Bf16, 8),
    ("ada", Ampere, F16, 8),
    ("ada", Ampere, Tf32, 4),
    ("ada", Ampere, E4m3, 32),
    ("ada", Ampere, E5m2, 32),
    ("b200", Blackwell, Bf16, 16),
    ("b200", Blackwell, F16, 16),
    ("b200", Blackwell, Tf32, 4),
    ("h100", Hopper, Bf16, 16),
    ("h100", Hopper, F16, 16),
    ("h100", Hopper, Tf32, 4),
    ("h100", Hopper, E4m3, 32),
    ("h100", Hopper, E5m2, 32),
];

fn check_vectors(path: &Path, model: TensorCore, k: usize) -> Result<(), Failed> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
    assert!(
        !values.is_empty() && values.len().is_multiple_of(2 * k + 2),
        "the file size is not a positive multiple of the record size"
    );
    for (index, record) in values.chunks(2 * k + 2).enumerate() {
        let operand_pairs = record[..k].iter().copied().zip(record[k..2 * k].iter().copied());
        assert_eq!(model.dot(operand_pairs, record[2 * k]).to_bits(), record[2 * k + 1].to_bits(), "record {index}");
    }
    Ok(())
}

fn main() -> ExitCode {
    let directory = std::env::var_os("GEMM_BI_VECTORS").map(PathBuf::from);
    let trials = VECTOR_SETS.map(|(gpu, generation, input, k)| {
        let name = format!("{gpu}-{input:?}-k{k}").to_lowercase();
        let path = directory.clone().unwrap_or_default().join(&name).with_extension("bin");
        Trial::test(name, move || check_vectors(&path, TensorCore::new(generation, input), k))
            .with_ignored_flag(directory.is_none())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
