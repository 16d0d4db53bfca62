//! The signatures and constants, against cuBLAS 13's own headers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gemm_bi_cublas::constants;
use gemm_bi_cublas::entry_points::ENTRY_POINTS;

use crate::Suite;

pub fn add_tests(suite: &mut Suite) {
    let directory = std::env::var_os("GEMM_BI_CUBLAS_HEADERS");
    for (name, test) in [("signatures", check_signatures as fn(&str) -> _), ("constants", check_constants)] {
        let directory = directory.clone();
        suite.add(format!("headers::{name}"), directory.is_some(), move || {
            test(&read_headers(directory.unwrap().as_ref())?)
        });
    }
}

/// Concatenates the headers, without their block comments.
fn read_headers(directory: &Path) -> Result<String> {
    let mut text = String::new();
    for path in ["cublas_api.h", "cublasLt.h", "library_types.h"].map(|name| directory.join(name)) {
        let header = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        text.extend(header.split("*/").filter_map(|part| part.split("/*").next()));
    }
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Returns a parameter's name as this crate spells it, without underscores, and its size.
fn parse_parameter(declaration: &str) -> (String, usize) {
    let (c_type, name) = declaration.trim().rsplit_once([' ', '*']).unwrap();
    let name = name.trim_end_matches("[]").to_lowercase().replace('_', "").replace("array", "");
    let is_narrow = !declaration.contains(['*', '['])
        && ["int", "cublasOperation_t", "cudaDataType", "cudaDataType_t", "cublasComputeType_t", "cublasGemmAlgo_t"]
            .contains(&c_type);
    (name.replace("lighthandle", "handle").replace("streamid", "stream"), if is_narrow { 4 } else { 8 })
}

fn check_signatures(headers: &str) -> Result<()> {
    let declarations = headers.split("cublasStatus_t CUBLASWINAPI ").skip(1);
    let declarations = Vec::from_iter(declarations.filter_map(|rest| rest.split_once(')')?.0.split_once('(')));
    for entry_point in ENTRY_POINTS {
        let name = entry_point.name;
        let (_, parameters) = declarations.iter().find(|(declared, _)| *declared == name).context(name)?;
        let expected = Vec::from_iter(parameters.split(',').map(parse_parameter));
        let actual = Vec::from_iter(entry_point.parameters.iter().map(|(name, size)| (name.replace('_', ""), *size)));
        ensure!(actual == expected, "{name} has {actual:?}, not {expected:?}");
    }
    // The exception is a deprecated routine for 8-bit images.
    let is_gemm = |name: &str| {
        ["gemm", "gemv"].iter().any(|part| name.to_lowercase().contains(part)) && name != "cublasUint8gemmBias"
    };
    for (name, _) in declarations.iter().filter(|(name, _)| is_gemm(name)) {
        ensure!(ENTRY_POINTS.iter().any(|entry_point| entry_point.name == *name), "{name} is not exported");
    }
    Ok(())
}

/// Evaluates an integer, an enumerator, or a bitwise OR of those.
fn evaluate_constant(headers: &str, expression: &str) -> Option<i32> {
    expression.split('|').map(|term| term.trim_matches([' ', '(', ')'])).try_fold(0, |value, term| {
        let evaluate_name =
            || evaluate_constant(headers, headers.split_once(&format!(" {term} = "))?.1.split([',', '}']).next()?);
        Some(value | term.parse().ok().or_else(evaluate_name)?)
    })
}

fn check_constants(headers: &str) -> Result<()> {
    let mut missing_names = Vec::new();
    for (name, value) in constants::ALL {
        match evaluate_constant(headers, name) {
            Some(expected) => ensure!(*value == expected, "{name} is {value}, not {expected}"),
            None => missing_names.push(*name),
        }
    }
    // cuBLAS 13.1.0 does not have these yet.
    missing_names.retain(|name| {
        !["CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE", "CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE"].contains(name)
    });
    ensure!(missing_names.is_empty(), "the headers do not define {missing_names:?}");
    Ok(())
}
