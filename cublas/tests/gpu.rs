//! The entry points on a GPU, against the CPU reference and against real cuBLAS.

use std::collections::BTreeMap;
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};
use gemm_bi::{Device, DeviceBuffer, Generation, Graph, Stream};
use gemm_bi_cublas::constants::*;
use gemm_bi_cublas::entry_points::{EntryPoint, Routine};

use crate::Suite;
use crate::case::{Case, MEMORY_BYTES, list_served_entry_points};
use crate::cublas::{Cublas, Function, Object, find_entry_point};
use crate::mapping::{get_mapped_status, list_edge_cases, list_invalid_cases};

const WORKSPACE_BYTES: usize = 4 << 20;

/// Creating or destroying a cuBLAS handle can synchronize the device, which invalidates a capture on any thread. So a test
/// that captures holds this lock exclusively, and any other shares it.
static CAPTURE_LOCK: RwLock<()> = RwLock::new(());

type RunnerTest = Box<dyn FnOnce(&mut Runner) -> Result<()> + Send>;
/// It returns whether it could compare the case.
type CaseCheck = fn(&mut Runner, &Case) -> Result<bool>;

pub fn add_tests(suite: &mut Suite) {
    let mut add_test = |name: String, test: RunnerTest| {
        let (cublas, device) = (suite.cublas, suite.device.clone());
        let is_modelled = device.as_ref().is_some_and(|device| device.info().generation().is_some());
        let captures = name.starts_with("graph_capture");
        suite.add(format!("gpu::{name}"), is_modelled && cublas.is_some(), move || {
            let _guards = (captures.then(|| CAPTURE_LOCK.write()), (!captures).then(|| CAPTURE_LOCK.read()));
            test(&mut Runner::new(cublas.unwrap(), &device.unwrap())?)
        });
    };
    let checks: [(&str, u64, CaseCheck); 3] = [
        ("native_bits", 24, check_native_bits),
        ("graph_capture", 6, check_graph_capture),
        ("differential", 24, compare_with_cublas),
    ];
    for entry_point in list_served_entry_points() {
        for (name, case_count, check_case) in checks {
            let case_count = case_count * if entry_point.routine == Routine::Matmul { 20 } else { 1 };
            add_test(
                format!("{name}::{}", entry_point.name),
                Box::new(move |runner| check_cases(runner, entry_point, case_count, check_case)),
            );
        }
    }
    add_test("differential::invalid_arguments".into(), Box::new(compare_status_codes));
    add_test("workspace_lifetime".into(), Box::new(check_workspace_lifetime));
}

struct Runner {
    cublas: &'static Cublas,
    generation: Generation,
    handle: Object,
    memory: DeviceBuffer<u8>,
    workspace: DeviceBuffer<u8>,
    memory_address: usize,
    workspace_address: i64,
    stream: Stream,
}

impl Runner {
    fn new(cublas: &'static Cublas, device: &Device) -> Result<Self> {
        let stream = Stream::new(device)?;
        let (mut memory, mut workspace) =
            (DeviceBuffer::zeros(&stream, MEMORY_BYTES)?, DeviceBuffer::zeros(&stream, WORKSPACE_BYTES)?);
        Ok(Self {
            cublas,
            generation: device.info().generation().context("the reference has no model of this GPU")?,
            handle: cublas.create_object("cublasCreate_v2", &[])?,
            memory_address: memory.mut_ptr_on(&stream)? as usize,
            workspace_address: workspace.mut_ptr_on(&stream)? as i64,
            memory,
            workspace,
            stream,
        })
    }

    fn call_with_handle(&self, name: &str, values: &[i64]) -> Result<()> {
        // SAFETY: the handle is alive, and the callers pass modes, live streams and the runner's workspace.
        unsafe { self.cublas.call(name, &[&[self.handle.0], values].concat()) }
    }

    /// Configures the handle for a case. A third of the cases have no workspace, and a third a small one.
    fn configure_handle(&self, case: &Case, stream: &Stream) -> Result<BTreeMap<&'static str, i64>> {
        let (stream, workspace_bytes) =
            (stream.as_raw() as i64, [0, 16 << 10, WORKSPACE_BYTES as i64][case.seed as usize % 3]);
        self.call_with_handle("cublasSetStream_v2", &[stream])?;
        if case.entry_point.routine != Routine::Matmul {
            // cuBLAS 12 rejects the flag for f64 emulation, which no case depends on.
            self.call_with_handle(
                "cublasSetMathMode",
                &[(case.math_mode & !CUBLAS_FP64_EMULATED_FIXEDPOINT_MATH).into()],
            )?;
            self.call_with_handle("cublasSetPointerMode_v2", &[case.pointer_mode.into()])?;
            self.call_with_handle("cublasSetSmCountTarget", &[if case.seed % 5 == 4 { 2 } else { 0 }])?;
            if workspace_bytes > 0 {
                self.call_with_handle("cublasSetWorkspace_v2", &[self.workspace_address, workspace_bytes])?;
            }
        }
        // A cuBLAS handle is also a cuBLASLt handle.
        let context = [("handle", self.handle.0), ("stream", stream), ("workspace", self.workspace_address)];
        Ok(context.into_iter().chain([("workspace_size_in_bytes", workspace_bytes)]).collect())
    }

    fn enqueue_call(
        &self,
        case: &Case,
        function: Function,
        mut context: BTreeMap<&'static str, i64>,
    ) -> Result<Status> {
        let mut descriptors = Vec::new();
        for (parameter, attributes) in &case.descriptors {
            descriptors.push(self.cublas.create_descriptor(parameter, attributes)?);
            context.insert(parameter, descriptors[descriptors.len() - 1].0);
        }
        // SAFETY: the case's device addresses lie in the runner's memory, and it owns its host memory.
        Ok(unsafe { function.call(&case.list_values(&context)) })
    }

    fn read_memory(&self, case: &Case) -> Result<Vec<u8>> {
        let mut bytes = vec![0; case.memory.len()];
        self.memory.read(&self.stream, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// Returns the status, and the memory after the call.
    fn run_case(&mut self, case: &Case, function: Function) -> Result<(Status, Vec<u8>)> {
        self.memory.write(&self.stream, 0, &case.memory)?;
        let status = self.enqueue_call(case, function, self.configure_handle(case, &self.stream)?)?;
        Ok((status, self.read_memory(case)?))
    }
}

fn check_cases(
    runner: &mut Runner,
    entry_point: &'static EntryPoint,
    case_count: u64,
    check_case: CaseCheck,
) -> Result<()> {
    let (mut compared_count, mut failures) = (0, Vec::new());
    for seed in 0..case_count {
        let case = Case::generate(entry_point, seed, runner.memory_address);
        match check_case(runner, &case) {
            Ok(is_compared) => compared_count += u64::from(is_compared),
            Err(error) => failures.push(format!("{error:#}, in {}", case.describe())),
        }
    }
    ensure!(failures.is_empty(), "{} of {case_count} cases failed:\n{}", failures.len(), failures.join("\n"));
    ensure!(compared_count > 0, "cuBLAS supports none of the {case_count} cases");
    Ok(())
}

fn check_native_bits(runner: &mut Runner, case: &Case) -> Result<bool> {
    let (status, memory) = runner.run_case(case, Function::of(case.entry_point))?;
    ensure!(status == CUBLAS_STATUS_SUCCESS, "the status is {status}");
    case.check_bits(runner.generation, &memory).map(|()| true)
}

/// The operands, with any pointer arrays and device scalars, are written only after the capture.
fn check_graph_capture(runner: &mut Runner, case: &Case) -> Result<bool> {
    runner.memory.fill_bytes(&runner.stream, 0)?;
    runner.stream.synchronize()?;
    let mut graph = Graph::capture(runner.stream.device(), |stream| {
        let status =
            runner.enqueue_call(case, Function::of(case.entry_point), runner.configure_handle(case, stream)?)?;
        ensure!(status == CUBLAS_STATUS_SUCCESS, "the status is {status}");
        runner.call_with_handle("cublasSetStream_v2", &[runner.stream.as_raw() as i64])
    })?;
    ensure!(runner.read_memory(case)?.iter().all(|byte| *byte == 0), "the call ran during the capture");
    for _ in 0..2 {
        runner.memory.write(&runner.stream, 0, &case.memory)?;
        graph.launch(&runner.stream)?;
        case.check_bits(runner.generation, &runner.read_memory(case)?)?;
    }
    Ok(true)
}

/// gemm-bi also runs layouts, alignments and types for which cuBLAS has no kernel.
fn compare_with_cublas(runner: &mut Runner, case: &Case) -> Result<bool> {
    let (status, memory) = runner.run_case(case, Function::of(case.entry_point))?;
    ensure!(status == CUBLAS_STATUS_SUCCESS, "the status is {status}");
    case.check_error_bound(&memory)?;
    // cuBLAS may read A and B, which are then poisoned, if a zero alpha is on the device. Its kernels for pointer arrays
    // may assume an alignment.
    let has_zero_alpha = case.problems.iter().any(|problem| problem.alpha == 0.0);
    let needs_alignment = case.entry_point.routine == Routine::Matmul || case.has_pointer_arrays();
    if has_zero_alpha || needs_alignment && !case.is_aligned {
        return Ok(false);
    }
    let (status, memory) = runner.run_case(case, runner.cublas.find_function(case.entry_point.name)?)?;
    if status == CUBLAS_STATUS_NOT_SUPPORTED {
        return Ok(false);
    }
    ensure!(status == CUBLAS_STATUS_SUCCESS, "cuBLAS's status is {status}");
    case.check_error_bound(&memory).context("in cuBLAS's result").map(|()| true)
}

fn compare_status_codes(runner: &mut Runner) -> Result<()> {
    let (mut mismatches, mut cases) = (Vec::new(), list_invalid_cases(runner.memory_address));
    // Some of cuBLAS's routines launch a kernel with a negative batch count.
    cases.retain(|case| case.arguments.get("batch_count") != Some(&-1));
    cases.extend(list_edge_cases(runner.memory_address).into_iter().map(|(case, _)| case));
    for case in cases {
        let (expected, _) = runner.run_case(&case, runner.cublas.find_function(case.entry_point.name)?)?;
        let (status, memory) = runner.run_case(&case, Function::of(case.entry_point))?;
        let strict_status = get_mapped_status(&case);
        // cuBLAS 13.1's GEMV succeeds for most arguments that its documentation calls invalid.
        let is_unchecked = case.entry_point.routine == Routine::Gemv && expected == CUBLAS_STATUS_SUCCESS;
        let expected = [expected, if is_unchecked { CUBLAS_STATUS_INVALID_VALUE } else { expected }];
        if [status, strict_status] != expected || !is_unchecked && memory != case.memory {
            mismatches.push(format!("{status} and {strict_status}, not {expected:?}, for {}", case.describe()));
        }
    }
    ensure!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    Ok(())
}

/// A batch of pointers needs scratch memory. It takes the handle's workspace until the stream is set.
fn check_workspace_lifetime(runner: &mut Runner) -> Result<()> {
    let entry_point = find_entry_point("cublasSgemmBatched");
    let mut cases = (0..).map(|index| Case::generate(entry_point, 6 * index + 2, runner.memory_address));
    let case = cases.find(|case| case.problems[0].alpha != 0.0 && case.problems[0].extents[0] > 0).unwrap();
    for resets_workspace in [false, true] {
        runner.workspace.fill_bytes(&runner.stream, 0)?;
        runner.memory.write(&runner.stream, 0, &case.memory)?;
        let context = runner.configure_handle(&case, &runner.stream)?;
        if resets_workspace {
            runner.call_with_handle("cublasSetStream_v2", &[context["stream"]])?;
        }
        runner.enqueue_call(&case, Function::of(entry_point), context)?;
        case.check_bits(runner.generation, &runner.read_memory(&case)?)?;
        let is_unused = runner.workspace.to_vec(&runner.stream)?.iter().all(|byte| *byte == 0);
        ensure!(is_unused == resets_workspace, "resets_workspace is {resets_workspace}, and is_unused is {is_unused}");
    }
    Ok(())
}
