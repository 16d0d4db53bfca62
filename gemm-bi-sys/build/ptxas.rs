//! Reads ptxas's report for what silently makes a kernel slow.

/// One line for each spill, use of local memory, serialised wgmma and ignored setmaxnreg.
pub fn find_faults(report: &str) -> Vec<String> {
    let mut function = "";
    let mut faults = Vec::new();
    for line in report.lines().map(str::trim) {
        if let Some((_, name)) = line.split_once("Compiling entry function ") {
            function = name;
        }
        let uses_local_memory = line.split(", ").any(|figure| {
            ["bytes stack frame", "bytes spill stores", "bytes spill loads", "bytes lmem"]
                .iter()
                .any(|unit| figure.strip_suffix(unit).is_some_and(|count| count.trim() != "0"))
        });
        if uses_local_memory {
            faults.push(format!("{function}: {line}"));
        } else if line.contains("wgmma") && line.contains("serialized")
            || line.contains("setmaxnreg") && line.contains("ignored")
        {
            faults.push(line.into());
        }
    }
    faults
}

/// Whether a line of [`find_faults`] is for an architecture that the kernels are tuned for. Some spill on Blackwell.
pub fn is_for_tuned_architecture(fault: &str) -> bool {
    !["'sm_100'", "'sm_120'"].iter().any(|architecture| fault.contains(architecture))
}
