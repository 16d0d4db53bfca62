//! The host time and GPU time of a layer through the interposer, through cuBLAS and through the native API.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/cublas.rs"]
mod cublas;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cublas::{Cublas, Function, Object, find_entry_point, find_interposer};
use gemm_bi::ElementType::{self, Bf16, F32};
use gemm_bi::{
    BatchMut, BatchRef, Device, DeviceBuffer, Event, GemmDescriptor, GemmPlan, Graph, Input, Layout, MathMode,
    MatrixMut, MatrixRef, Output, Preference, Stream, Workspace, bf16,
};
use gemm_bi_cublas::constants::*;
use libloading::Library;

/// Fewer than the driver queues without blocking.
const CALLS_PER_SAMPLE: u32 = 50;
const SAMPLE_COUNT: usize = 15;
const WORKSPACE_BYTES: usize = 32 << 20;
const CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: i64 = 1;
/// The tokens, outputs and inputs of each layer.
const SHAPES: [[usize; 3]; 4] = [[16, 64, 64], [1, 4096, 4096], [64, 4096, 4096], [2048, 4096, 4096]];
const BATCH_COUNT: usize = 4;
const POINTER_ALIGNMENT: usize = 16;
/// The entry point, the element type, and whether the scalars are on the device.
const FORMS: [(&str, ElementType, bool); 6] = [
    ("cublasGemmEx", Bf16, false),
    ("cublasLtMatmul", Bf16, false),
    ("cublasSgemm_v2", F32, false),
    ("cublasGemmStridedBatchedEx", Bf16, false),
    ("cublasGemmBatchedEx", Bf16, false),
    ("cublasGemmEx", Bf16, true),
];
static HOST_SCALARS: [f32; 2] = [1.0, 0.0];

/// Enqueues this many calls on a stream.
type Calls<'a> = &'a dyn Fn(&Stream, u32) -> Result<()>;

/// Returns each implementation's median host time and GPU time, in microseconds. The GPU time is that of a graph, which
/// the host cannot delay. The implementations' samples are interleaved.
fn measure_times(stream: &Stream, implementations: [Calls<'_>; 3]) -> Result<[[f64; 2]; 3]> {
    let mut graphs = Vec::new();
    for enqueue_calls in implementations {
        enqueue_calls(stream, 1)?;
        stream.synchronize()?;
        graphs.push(Graph::capture(stream.device(), |stream| enqueue_calls(stream, CALLS_PER_SAMPLE))?);
    }
    let mut samples = [(); 3].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..SAMPLE_COUNT {
        for ((enqueue_calls, graph), samples) in implementations.iter().zip(&mut graphs).zip(&mut samples) {
            let start_time = Instant::now();
            enqueue_calls(stream, CALLS_PER_SAMPLE)?;
            samples[0].push(start_time.elapsed());
            // The first replay keeps the GPU busy while the host launches the second.
            graph.launch(stream)?;
            let start_event = Event::record(stream)?;
            graph.launch(stream)?;
            samples[1].push(Event::record(stream)?.since(&start_event)?);
        }
    }
    Ok(samples.map(|samples| {
        samples.map(|mut times| (*times.select_nth_unstable(SAMPLE_COUNT / 2).1 / CALLS_PER_SAMPLE).as_secs_f64() * 1e6)
    }))
}

fn get_host_address<T>(value: *const T) -> i64 {
    value.expose_provenance() as i64
}

struct Benchmark {
    cublas: &'static Cublas,
    interposer: Library,
    handle: Object,
    stream: Stream,
    buffers: Vec<DeviceBuffer<u8>>,
}

/// The arguments of one call, by parameter name.
type Values = BTreeMap<&'static str, i64>;

impl Benchmark {
    /// Returns the address of a copy, which lives until `buffers` is cleared.
    fn upload_bytes(&mut self, bytes: &[u8]) -> Result<i64> {
        Ok(self.buffers.push_mut(DeviceBuffer::from_slice(&self.stream, bytes)?).mut_ptr_on(&self.stream)? as i64)
    }

    /// The values lie in [-1, 1] as bf16, and also as f32.
    fn upload_operand(&mut self, bytes: usize) -> Result<i64> {
        let pattern = Vec::from_iter((0..4099).flat_map(|index| bf16::from_f32((index as f32).sin()).to_le_bytes()));
        self.upload_bytes(&pattern.repeat(bytes.div_ceil(pattern.len())))
    }

    fn find_interposed(&self, name: &str) -> Result<Function> {
        Function::find(&self.interposer, name)
    }

    /// Adds the arguments of `cublasLtMatmul`, and returns the descriptors. cuBLASLt gets its best algorithm in advance,
    /// which is its fastest call.
    fn describe_matmul(&self, values: &mut Values, heuristic: &mut [u64; 12]) -> Result<[Object; 4]> {
        let matmul = BTreeMap::from([
            (CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T.to_ne_bytes().into()),
            (CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS.to_ne_bytes().into()),
            (CUBLASLT_MATMUL_DESC_BIAS_POINTER, values["bias"].to_ne_bytes().into()),
        ]);
        let create_layout = |rows, cols| {
            let arguments = ["a_type", rows, cols, rows].map(|name| values[name]);
            self.cublas.create_object("cublasLtMatrixLayoutCreate", &arguments)
        };
        let descriptors = [
            self.cublas.create_descriptor("compute_desc", &matmul)?,
            create_layout("k", "m")?,
            create_layout("k", "n")?,
            create_layout("m", "n")?,
        ];
        let [matmul, a, b, d] = descriptors.each_ref().map(|descriptor| descriptor.0);
        let (preference, mut result_count) = (self.cublas.create_object("cublasLtMatmulPreferenceCreate", &[])?, 0i32);
        // A result starts with its algorithm.
        let (algo, result_count) = (get_host_address(heuristic.as_mut_ptr()), get_host_address(&raw mut result_count));
        let limit = [preference.0, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, get_host_address(&WORKSPACE_BYTES), 8];
        let query = [self.handle.0, matmul, a, b, d, d, preference.0, 1, algo, result_count];
        // SAFETY: the limit has 8 bytes, and `heuristic` has the size of a `cublasLtMatmulHeuristicResult_t`.
        unsafe {
            self.cublas.call("cublasLtMatmulPreferenceSetAttribute", &limit)?;
            self.cublas.call("cublasLtMatmulAlgoGetHeuristic", &query)?;
        }
        values.extend([("compute_desc", matmul), ("a_desc", a), ("b_desc", b), ("c_desc", d), ("d_desc", d)]);
        values.extend([("algo", algo), ("d", values["c"])]);
        Ok(descriptors)
    }

    /// Allocates `Y = X·Wᵀ`, where W is cuBLAS's A.
    fn allocate_layer(&mut self, element: ElementType, batch: usize, [n, m, k]: [usize; 3]) -> Result<Values> {
        let data_type = if element == F32 { CUDA_R_32F } else { CUDA_R_16BF };
        let mut values = Values::from([
            ("handle", self.handle.0),
            ("alpha", get_host_address(&HOST_SCALARS[0])),
            ("beta", get_host_address(&HOST_SCALARS[1])),
            ("bias", self.upload_operand(m * element.size())?),
            ("workspace", self.upload_operand(WORKSPACE_BYTES)?),
        ]);
        for (name, stride, length) in [("a", "stride_a", m * k), ("b", "stride_b", n * k), ("c", "stride_c", m * n)] {
            values.extend([(name, self.upload_operand(batch * length * element.size())?), (stride, length as i64)]);
        }
        let extents = [("m", m), ("n", n), ("k", k), ("lda", k), ("ldb", k), ("ldc", m), ("batch_count", batch)];
        let sizes = extents.into_iter().chain([("workspace_size_in_bytes", WORKSPACE_BYTES)]);
        values.extend(sizes.map(|(name, size)| (name, size as i64)));
        let types = ["a_type", "b_type", "c_type"].map(|name| (name, data_type));
        let options = [("transa", CUBLAS_OP_T), ("transb", CUBLAS_OP_N), ("algo", CUBLAS_GEMM_DEFAULT)];
        let enumerators = types.into_iter().chain(options).chain([("compute_type", CUBLAS_COMPUTE_32F)]);
        values.extend(enumerators.map(|(name, enumerator)| (name, enumerator.into())));
        Ok(values)
    }

    fn measure_layer(&mut self, form: (&str, ElementType, bool), shape: [usize; 3]) -> Result<[[f64; 2]; 3]> {
        let ((name, element, has_device_scalars), [tokens, outputs, inputs]) = (form, shape);
        let (is_matmul, has_pointer_arrays) = (name == "cublasLtMatmul", name == "cublasGemmBatchedEx");
        let batch = if name.contains("Batched") { BATCH_COUNT } else { 1 };
        self.buffers.clear();
        let (mut values, mut heuristic) = (self.allocate_layer(element, batch, shape)?, [0; 12]);
        let _descriptors = is_matmul.then(|| self.describe_matmul(&mut values, &mut heuristic)).transpose()?;
        if has_pointer_arrays {
            for (name, stride) in [("a", "stride_a"), ("b", "stride_b"), ("c", "stride_c")] {
                let locate_matrix = |index| values[name] + index * values[stride] * element.size() as i64;
                let pointers = Vec::from_iter((0..batch as i64).map(locate_matrix).flat_map(i64::to_ne_bytes));
                values.insert(name, self.upload_bytes(&pointers)?);
            }
        }
        if has_device_scalars {
            for (name, scalar) in ["alpha", "beta"].into_iter().zip(HOST_SCALARS) {
                values.insert(name, self.upload_bytes(&scalar.to_ne_bytes())?);
            }
        }
        // SAFETY: the handle is alive, and `CUBLAS_POINTER_MODE_DEVICE` is 1.
        unsafe { self.cublas.call("cublasSetPointerMode_v2", &[self.handle.0, has_device_scalars.into()]) }?;

        let list_values = |name| {
            let parameters = find_entry_point(name).parameters.iter();
            Vec::from_iter(parameters.filter_map(|(parameter, _)| values.get(parameter).copied()))
        };
        let (arguments, workspace_arguments) = (list_values(name), list_values("cublasSetWorkspace_v2"));
        let [set_stream, set_workspace] =
            [self.find_interposed("cublasSetStream_v2")?, self.find_interposed("cublasSetWorkspace_v2")?];
        let [call_interposer, call_cublas] =
            [self.find_interposed(name)?, self.cublas.find_function(name)?].map(|function| {
                let (handle, arguments, workspace_arguments) = (self.handle.0, &arguments, &workspace_arguments);
                // SAFETY: the arguments describe the buffers, which outlive the work.
                move |stream: &Stream, call_count| unsafe {
                    // The stream is the last parameter of `cublasLtMatmul`, and the other functions ignore it.
                    let arguments = [arguments, &[stream.as_raw() as i64][..]].concat();
                    let mut status =
                        set_stream.call(&[handle, stream.as_raw() as i64]) | set_workspace.call(workspace_arguments);
                    (0..call_count).for_each(|_| status |= function.call(&arguments));
                    ensure!(status == CUBLAS_STATUS_SUCCESS, "{name} returned {status}");
                    Ok(())
                }
            });

        let [x, w, y, bias, alpha, beta, workspace] =
            ["b", "a", "c", "bias", "alpha", "beta", "workspace"].map(|name| values[name]);
        // SAFETY: likewise.
        let view_operands = || unsafe {
            let view_row =
                |address: i64, element, cols| MatrixRef::from_raw(address as _, element, Layout::row_major(1, cols));
            let view_input = |address: i64, layout: Layout| match (has_pointer_arrays, layout.with_batch(batch)) {
                (true, layout) => {
                    BatchRef::from_pointers(address as _, POINTER_ALIGNMENT, element, layout).map(Input::from)
                }
                (false, layout) => MatrixRef::from_raw(address as _, element, layout).map(Input::from),
            };
            let layout = Layout::row_major(tokens, outputs).with_batch(batch);
            let mut output: Output<'_> = match has_pointer_arrays {
                true => BatchMut::from_pointers(y as _, POINTER_ALIGNMENT, element, layout)?.into(),
                false => MatrixMut::from_raw(y as _, element, layout)?.into(),
            };
            if is_matmul {
                output = output.bias(view_row(bias, element, outputs)?);
            } else if has_device_scalars {
                output =
                    output.device_alpha(view_row(alpha, F32, 1)?).accumulate(1.0).device_beta(view_row(beta, F32, 1)?);
            }
            let weights = view_input(w, Layout::row_major(outputs, inputs).transposed())?;
            let workspace = Workspace::from_raw(workspace as _, WORKSPACE_BYTES)?;
            anyhow::Ok((view_input(x, Layout::row_major(tokens, inputs))?, weights, output, workspace))
        };
        let (x, w, output, _) = view_operands()?;
        let descriptor = GemmDescriptor::of(MathMode::default_for(element), x, w, &output);
        let plan = GemmPlan::select_for(self.stream.device().info(), &descriptor, &Preference::default(), x, w)?;
        let call_native = |stream: &Stream, call_count| {
            (0..call_count).try_for_each(|_| {
                let (x, w, output, workspace) = view_operands()?;
                Ok(plan.run(stream, x, w, output, Some(workspace))?)
            })
        };
        measure_times(&self.stream, [&call_interposer, &call_cublas, &call_native])
    }
}

fn main() -> Result<()> {
    let stream = Stream::new(&Device::shared(0)?)?;
    let cublas = Cublas::load().context("cannot load libcublas.so.13 or libcublas.so.12; set LD_LIBRARY_PATH")?;
    let path = find_interposer().context("cannot find libgemm_bi_cublas.so; set GEMM_BI_CUBLAS_LIBRARY")?;
    // SAFETY: its constructors have no preconditions.
    let interposer = unsafe { Library::new(&path) }?;
    let handle = cublas.create_object("cublasCreate_v2", &[])?;
    let mut benchmark = Benchmark { cublas, interposer, handle, stream, buffers: Vec::new() };
    println!(
        "entry_point,type,device_scalars,tokens,outputs,inputs,\
         host_us,cublas_host_us,native_host_us,gpu_us,cublas_gpu_us,native_gpu_us"
    );
    for form @ (name, element, has_device_scalars) in FORMS {
        for shape @ [tokens, outputs, inputs] in SHAPES {
            let times = benchmark.measure_layer(form, shape)?;
            let [host, gpu] = [0, 1].map(|index| times.map(|times| format!("{:.2}", times[index])).join(","));
            println!("{name},{element},{has_device_scalars},{tokens},{outputs},{inputs},{host},{gpu}");
        }
    }
    Ok(())
}
