//! The build's choice of compiler and flags, and its reading of ptxas's report and of a prebuilt library.

#[path = "../../gemm-bi-sys/build/architectures.rs"]
mod architectures;
#[path = "../../gemm-bi-sys/build/prebuilt.rs"]
mod prebuilt;
#[path = "../../gemm-bi-sys/build/ptxas.rs"]
mod ptxas;
#[expect(dead_code, reason = "`find_nvcc` reads the real environment")]
#[path = "../../gemm-bi-sys/build/toolkit.rs"]
mod toolkit;

use std::os::unix::fs::symlink;
use std::path::Path;

use architectures::{Architectures, Target};

const CLEAN: &str = "ptxas info    : Compiling entry function 'kernel' for 'sm_90a'
ptxas info    : Function properties for kernel
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers, 16640 bytes smem";

#[test]
fn a_clean_report_passes() {
    assert_eq!(ptxas::find_faults(CLEAN), Vec::<String>::new());
}

#[test]
fn local_memory_fails_and_names_the_kernel() {
    for statistic in ["stack frame", "spill stores", "spill loads"] {
        let faults =
            ptxas::find_faults(&CLEAN.replace(&format!("0 bytes {statistic}"), &format!("80 bytes {statistic}")));
        assert!(faults.len() == 1 && faults[0].contains("'kernel'"), "{statistic}: {faults:?}");
    }
}

#[test]
fn a_spill_fails_only_on_tuned_architectures() {
    for (architecture, expected) in
        [("80", true), ("86", true), ("89", true), ("90", true), ("90a", true), ("100", false), ("120", false)]
    {
        let report = CLEAN.replace("90a", architecture).replace("0 bytes spill stores", "8 bytes spill stores");
        let faults = ptxas::find_faults(&report);
        assert_eq!(ptxas::is_for_tuned_architecture(&faults[0]), expected, "sm_{architecture}");
    }
}

#[test]
fn performance_notes_fail() {
    for note in [
        "(C7515) Potential Performance Loss: wgmma.mma_async instructions are serialized due to non wgmma instructions",
        "(C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to determine register count at entry.",
    ] {
        assert_eq!(ptxas::find_faults(&format!("ptxas info    : {note}\n{CLEAN}")).len(), 1, "{note}");
    }
}

#[test]
fn a_prebuilt_library_needs_the_same_abi_version() {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("prebuilt");
    let abi = prebuilt::abi_version(concat!(env!("CARGO_MANIFEST_DIR"), "/csrc").as_ref()).unwrap();
    assert!(prebuilt::check(&directory.join("missing"), &abi).unwrap_err().contains("libcudart_static.a"));
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join("libcudart_static.a"), "").unwrap();
    for (version, accepted) in [(abi.as_str(), true), ("0123456789abcdef", false), ("", false)] {
        std::fs::write(directory.join("libgemm_bi_kernels.a"), format!("!<arch>gemm-bi kernel ABI {version}\0"))
            .unwrap();
        let outcome = prebuilt::check(&directory, &abi);
        assert!(
            outcome.as_ref().map_or_else(|message| !accepted && message.contains(&abi), |_| accepted),
            "{outcome:?}"
        );
    }
}

#[test]
fn each_architecture_is_compiled_from_a_virtual_one_that_has_its_instructions() {
    let list_pairs = |list, target| {
        let flags = Architectures::parse(list).unwrap().get_flags(target, "").unwrap_or_default();
        flags.join(" ").replace("-gencode=arch=compute_", "").replace(",code=", ">")
    };
    assert_eq!(list_pairs(None, Target::Every), "80>sm_80 80>sm_86 80>sm_89 90>sm_90 80>compute_80");
    assert_eq!(list_pairs(Some("89"), Target::EveryWithFp8), "89>sm_89 80>compute_80");
    assert_eq!(list_pairs(Some("80"), Target::EveryWithSubbyteMma), "80>sm_80 80>compute_80 100>compute_100");
    assert_eq!(list_pairs(Some("120, 100"), Target::EveryWithSubbyteMma), "100>sm_100 120>sm_120");
    assert_eq!(list_pairs(Some("100"), Target::Sm90), "");
    assert!(!list_pairs(Some("100"), Target::Host).contains("GBI_SM90"));
    assert!(Architectures::parse(Some("90,75")).is_err_and(|message| message.contains("\"75\"")));
}

#[test]
fn an_old_nvcc_is_skipped_or_named() {
    let [old, new] = ["12.4", "12.8"].map(|release| {
        let toolkit = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cuda-{release}"));
        let _ = std::fs::remove_dir_all(&toolkit);
        std::fs::create_dir_all(toolkit.join("bin")).unwrap();
        symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/fake_nvcc.sh"), toolkit.join("bin/nvcc")).unwrap();
        toolkit
    });
    let (old_nvcc, missing) = (old.join("bin/nvcc"), old.join("missing"));
    let variables = [None, Some(old.clone().into()), Some(new.clone().into())];
    assert_eq!(toolkit::select_nvcc(variables, Some(old_nvcc.clone()), &old), Ok(new.join("bin/nvcc")));
    for variables in [[Some(old_nvcc.clone().into()), None, Some(new.into())], [None, None, None]] {
        let message = toolkit::select_nvcc(variables, Some(old_nvcc.clone()), &missing).unwrap_err();
        assert!(message.contains("is release 12.4, but gemm-bi needs 12.8"), "{message}");
    }
}
