//! The scoreboard's parsing of a cases file, through its command line.

use std::io::Write;
use std::process::{Command, Stdio};

const HEADER: &str = "suite,op,input,output,math,batch,m,n,k,epilogue";
const CASE: &str = "decode,forward,bf16,bf16,tensor,1,8,4096,4096,bias";

fn dry_run(file: &str) -> Result<String, String> {
    dry_run_with(file, &[])
}

fn dry_run_with(file: &str, options: &[&str]) -> Result<String, String> {
    let mut scoreboard = Command::new(env!("CARGO_BIN_EXE_scoreboard"));
    scoreboard
        .args(["--dry-run", "--cases", "/dev/stdin"])
        .args(options)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = scoreboard.spawn().unwrap();
    child.stdin.take().unwrap().write_all(file.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn a_spreadsheet_export_parses_like_a_clean_file() {
    let clean = dry_run(&format!("{HEADER}\n{CASE}\n")).unwrap();
    assert!(clean.starts_with("decode") && clean.lines().count() == 1, "{clean}");
    let saved = format!(
        "\u{feff}{}\r\n,,,,,,,,,\r\n{}\r\n",
        HEADER.to_uppercase(),
        CASE.replace(',', ", ").to_uppercase().replace("DECODE", "decode")
    );
    assert_eq!(dry_run(&saved), Ok(clean));
}

#[test]
fn packed_weights_serve_every_pass_but_dw() {
    for input in ["w4a16", "w8a16", "mxfp4", "nvfp4"] {
        let run = |op| dry_run(&format!("{HEADER}\n{}", CASE.replace("forward,bf16", &format!("{op},{input}"))));
        for op in ["forward", "dx", "grouped"] {
            assert!(run(op).unwrap().contains(input));
        }
        assert!(run("dw").unwrap_err().contains("whose weights are frozen"));
    }
}

#[test]
fn swiglu_is_fused_composed_or_rejected_with_its_cause() {
    let run = |value, replacement| {
        dry_run(&format!("{HEADER}\n{}", CASE.replace("bias", "swiglu").replace(value, replacement)))
    };
    assert!(run("forward", "grouped").unwrap().contains("-gated-"));
    assert!(run("tensor", "strict").unwrap().contains("composed"));
    assert!(run(",4096,4096", ",4095,4096").unwrap_err().contains("must be even"));
    assert!(run("forward", "dx").unwrap_err().contains("has no epilogue"));
    assert!(run("swiglu", "bias_swiglu").unwrap_err().contains("with a bias"));
}

#[test]
fn an_invalid_file_is_rejected_with_its_cause() {
    for (file, cause) in [
        (format!("{HEADER}\n{CASE}").replace(',', ";"), "with commas between them"),
        (format!("{HEADER}\n{}", CASE.replace(",8,", ",8.0,")), "m is \"8.0\""),
        (format!("{HEADER}\n{}", CASE.replace(",8,", ",0,")), "m is \"0\""),
        (format!("{HEADER}\n{}", CASE.replace(",8,", ",3000000000,")), "must be at most 2000000000"),
        (format!("{HEADER}\n={CASE}"), "suite is \"=decode\""),
    ] {
        let message = dry_run(&file).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_unknown_value_in_any_column_fails_the_run() {
    for (value, unknown) in [
        ("forward", "convolve"),
        ("bf16,bf16", "bf15,bf16"),
        ("bf16,tensor", "f64,tensor"),
        ("tensor", "fast"),
        ("bias", "bias_tanh"),
    ] {
        let message = dry_run(&format!("{HEADER}\n{CASE}\n{}", CASE.replace(value, unknown))).unwrap_err();
        assert!(message.contains("line 3") && message.contains(unknown.split(',').next().unwrap()), "{message}");
    }
}

#[test]
fn the_reranker_is_compared_only_where_it_applies() {
    let file = format!("{HEADER}\n{CASE}\n{}", CASE.replace("forward,bf16", "forward,w4a16"));
    let output = dry_run_with(&file, &["--compare-reranker"]).unwrap();
    let is_comparison = Vec::from_iter(output.lines().map(|line| line.contains("without the reranker: hopper-")));
    assert_eq!(is_comparison, [false, true, false], "{output}");
}
