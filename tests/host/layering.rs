//! The imports of the `gemm-bi` crate go in one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each layer imports only from itself and those before it.
const LAYERS: [&str; 7] = ["problem", "reference", "planner", "cuda", "launch", "ops", "typed"];

/// For each `layer::module`, the modules in its `use` lines, apart from those of its unit tests.
fn read_imports() -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = BTreeMap::new();
    for layer in LAYERS {
        for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("gemm-bi/src").join(layer)).unwrap() {
            let path = entry.unwrap().path();
            let source = std::fs::read_to_string(&path).unwrap();
            let parse_import = |line: &str| {
                let path = line
                    .strip_prefix("use crate::")
                    .map(String::from)
                    .or_else(|| Some(format!("{layer}::{}", line.strip_prefix("use super::")?)))?;
                Some(Vec::from_iter(path.trim_end_matches(';').split("::").take(2)).join("::"))
            };
            let module = format!("{layer}::{}", path.file_stem().unwrap().display());
            imports.insert(module, source.lines().filter_map(parse_import).collect());
        }
    }
    imports
}

#[test]
fn no_layer_imports_a_later_one_or_the_crate_root() {
    let get_layer_index = |module: &str| LAYERS.iter().position(|layer| module.split("::").next() == Some(layer));
    for (module, imported_modules) in read_imports() {
        for imported in imported_modules {
            assert!(
                get_layer_index(&imported).is_some_and(|index| Some(index) <= get_layer_index(&module)),
                "{module} imports {imported}"
            );
        }
    }
}

#[test]
fn there_is_no_import_cycle() {
    let mut remaining = read_imports();
    assert!(remaining["planner::selection"].contains("planner::candidates"));
    while let Some(leaf) = remaining
        .iter()
        .find(|(_, imports)| !imports.iter().any(|module| remaining.contains_key(module)))
        .map(|(module, _)| module.clone())
    {
        remaining.remove(&leaf);
    }
    assert!(remaining.is_empty(), "these are in a cycle, or import one: {:?}", remaining.keys());
}
