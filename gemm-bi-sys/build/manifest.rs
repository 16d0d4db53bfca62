//! Reads `csrc/kernels/manifest.toml`, and generates the CUDA sources that it describes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;

use crate::architectures::Target;

const MANIFEST_PATH: &str = "kernels/manifest.toml";
const GENERATED_NOTICE: &str = "// Generated from csrc/kernels/manifest.toml.\n";

/// The manifest's header documents the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    gemm_units: Vec<GemmUnit>,
    source_units: Vec<TranslationUnit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GemmUnit {
    name: String,
    feature: Option<String>,
    namespace: String,
    target: Target,
    compile_order: u32,
    headers: Vec<String>,
    kernels: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TranslationUnit {
    pub path: PathBuf,
    pub target: Target,
    compile_order: u32,
}

impl Manifest {
    pub fn read(csrc: &Path) -> Result<Self, String> {
        let path = csrc.join(MANIFEST_PATH);
        let text = fs::read_to_string(&path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
        toml::from_str(&text).map_err(|error| format!("cannot parse {path:?}: {error}"))
    }

    /// Writes each enabled GEMM unit's source, and the `kernel_lists.inc` that `runtime/registry.cu` includes, to
    /// `output_directory`. Returns all translation units in compile order.
    pub fn generate_sources(self, csrc: &Path, output_directory: &Path) -> Result<Vec<TranslationUnit>, String> {
        let mut units = Vec::new();
        let mut kernel_lists = String::from(GENERATED_NOTICE);
        let is_enabled = |feature: &String| {
            env::var("CARGO_CFG_FEATURE").is_ok_and(|list| list.split(',').any(|name| name == feature))
        };
        for unit in self.gemm_units.iter().filter(|unit| unit.feature.as_ref().is_none_or(is_enabled)) {
            let path = output_directory.join(format!("{}.cu", unit.name));
            write_if_changed(&path, &unit.format_source())?;
            kernel_lists += &unit.format_registry_entry();
            units.push(TranslationUnit { path, target: unit.target, compile_order: unit.compile_order });
        }
        write_if_changed(&output_directory.join("kernel_lists.inc"), &kernel_lists)?;
        units.extend(self.source_units.into_iter().map(|unit| TranslationUnit { path: csrc.join(unit.path), ..unit }));
        units.sort_by_key(|unit| unit.compile_order);
        Ok(units)
    }
}

impl GemmUnit {
    fn format_source(&self) -> String {
        let Self { name, namespace, .. } = self;
        let includes = String::from_iter(self.headers.iter().map(|header| format!("#include \"{header}\"\n")));
        let kernels = self.kernels.join(",\n      ");
        format!(
            "{GENERATED_NOTICE}{includes}
namespace gbi {{

KernelList get_{name}_kernels() {{
  using namespace {namespace};
  return list_kernels<
      {kernels}>();
}}

}}  // namespace gbi
"
        )
    }

    fn format_registry_entry(&self) -> String {
        let entry = format!("GBI_KERNEL_LIST(get_{}_kernels)\n", self.name);
        if self.target == Target::Sm90 { format!("#ifdef GBI_SM90\n{entry}#endif\n") } else { entry }
    }
}

/// An unchanged file keeps its modification time, so that its object is not recompiled.
fn write_if_changed(path: &Path, content: &str) -> Result<(), String> {
    if fs::read_to_string(path).is_ok_and(|existing| existing == content) {
        return Ok(());
    }
    fs::write(path, content).map_err(|error| format!("cannot write {path:?}: {error}"))
}
