//! A two-layer perceptron in bf16 with f32 master weights, trained by gradient descent on squared error.

use std::ffi::{c_int, c_void};

use anyhow::Result;
use gemm_bi::{Activation, Device, DeviceBuffer, Graph, Linear, Output, Stream, WeightLayout, bf16};
use gemm_bi_harness::kernels::check_launch;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// More than one segment, so that dW uses split-K with scratch.
const TOKENS: usize = 8192;
const INPUTS: usize = 64;
const HIDDEN: usize = 256;
const OUTPUTS: usize = 16;
const LEARNING_RATE: f64 = 0.1;
pub const STEPS: usize = 200;

unsafe extern "C" {
    fn mlp_relu_backward(stream: *mut c_void, gradient: *mut bf16, pre_activation: *const bf16, count: c_int) -> c_int;
    fn mlp_round_to_bf16(stream: *mut c_void, rounded: *mut bf16, values: *const f32, count: c_int) -> c_int;
}

struct Layer {
    inputs: usize,
    outputs: usize,
    master: DeviceBuffer<f32>,
    weights: DeviceBuffer<bf16>,
    bias: DeviceBuffer<f32>,
}

impl Layer {
    fn new(stream: &Stream, inputs: usize, outputs: usize, rng: &mut ChaCha8Rng) -> Result<Self> {
        let limit = (3.0 / inputs as f32).sqrt();
        let values: Vec<_> = (0..outputs * inputs).map(|_| rng.random_range(-limit..limit)).collect();
        let master = DeviceBuffer::from_slice(stream, &values)?;
        let (weights, bias) = (DeviceBuffer::zeros(stream, values.len())?, DeviceBuffer::zeros(stream, outputs)?);
        let mut layer = Self { inputs, outputs, master, weights, bias };
        layer.round_weights(stream)?;
        Ok(layer)
    }

    fn round_weights(&mut self, stream: &Stream) -> Result<()> {
        let (rounded, master) = (self.weights.mut_ptr_on(stream)?, self.master.ptr_on(stream)?);
        // SAFETY: both buffers have this length.
        check_launch(unsafe { mlp_round_to_bf16(stream.as_raw(), rounded, master, self.master.len() as c_int) })
    }

    fn forward(&self, stream: &Stream, activation: Activation, x: &DeviceBuffer<bf16>, y: Output<'_>) -> Result<()> {
        let (x, weights) = (x.matrix(TOKENS, self.inputs)?, self.weights.matrix(self.outputs, self.inputs)?);
        Ok(create_linear().with_activation(activation).forward(stream, x, weights, y.bias(self.bias.row()))?)
    }

    /// Accumulates the gradients directly into the parameters: `W = W − rate·dW`.
    fn update_parameters(&mut self, stream: &Stream, dy: &DeviceBuffer<bf16>, x: &DeviceBuffer<bf16>) -> Result<()> {
        let (dy, x) = (dy.matrix(TOKENS, self.outputs)?, x.matrix(TOKENS, self.inputs)?);
        let step = |parameters| Output::new(parameters).alpha(-LEARNING_RATE / TOKENS as f64).accumulate(1.0);
        create_linear().backward_dw(stream, dy, x, step(self.master.matrix_mut(self.outputs, self.inputs)?))?;
        create_linear().backward_bias(stream, dy, step(self.bias.row_mut()))?;
        self.round_weights(stream)
    }
}

fn create_linear() -> Linear {
    Linear::new(WeightLayout::OutIn)
}

struct Model {
    first: Layer,
    second: Layer,
    x: DeviceBuffer<bf16>,
    targets: DeviceBuffer<bf16>,
    pre_activation: DeviceBuffer<bf16>,
    hidden: DeviceBuffer<bf16>,
    hidden_gradient: DeviceBuffer<bf16>,
    error: DeviceBuffer<bf16>,
}

impl Model {
    fn new(stream: &Stream) -> Result<Self> {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let x: Vec<f32> = (0..TOKENS * INPUTS).map(|_| rng.random_range(-1.0..1.0)).collect();
        // Each target is a piecewise linear function of four inputs.
        let targets: Vec<_> = x.chunks(INPUTS / OUTPUTS).map(|x| x[0].abs() + x[1] - x[2].max(x[3])).collect();
        let upload = |values: &[f32]| {
            DeviceBuffer::from_slice(stream, &values.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>())
        };
        let activations = |width| DeviceBuffer::zeros(stream, TOKENS * width);
        Ok(Self {
            first: Layer::new(stream, INPUTS, HIDDEN, &mut rng)?,
            second: Layer::new(stream, HIDDEN, OUTPUTS, &mut rng)?,
            x: upload(&x)?,
            targets: upload(&targets)?,
            pre_activation: activations(HIDDEN)?,
            hidden: activations(HIDDEN)?,
            hidden_gradient: activations(HIDDEN)?,
            error: activations(OUTPUTS)?,
        })
    }

    fn step(&mut self, stream: &Stream) -> Result<()> {
        let hidden = Output::new(self.hidden.matrix_mut(TOKENS, HIDDEN)?)
            .keep_pre_activation(self.pre_activation.matrix_mut(TOKENS, HIDDEN)?);
        self.first.forward(stream, Activation::Relu, &self.x, hidden)?;
        // The gradient of the loss is the prediction minus the target.
        let error =
            Output::new(self.error.matrix_mut(TOKENS, OUTPUTS)?).plus(-1.0, self.targets.matrix(TOKENS, OUTPUTS)?);
        self.second.forward(stream, Activation::Identity, &self.hidden, error)?;

        let (error, weights) = (self.error.matrix(TOKENS, OUTPUTS)?, self.second.weights.matrix(OUTPUTS, HIDDEN)?);
        create_linear().backward_dx(stream, error, weights, self.hidden_gradient.matrix_mut(TOKENS, HIDDEN)?)?;
        let (gradient, pre_activation) =
            (self.hidden_gradient.mut_ptr_on(stream)?, self.pre_activation.ptr_on(stream)?);
        // SAFETY: both buffers have this length.
        check_launch(unsafe {
            mlp_relu_backward(stream.as_raw(), gradient, pre_activation, (TOKENS * HIDDEN) as c_int)
        })?;

        self.second.update_parameters(stream, &self.error, &self.hidden)?;
        self.first.update_parameters(stream, &self.hidden_gradient, &self.x)
    }

    fn compute_mean_squared_error(&self, stream: &Stream) -> Result<f64> {
        let errors = self.error.to_vec(stream)?;
        Ok(errors.iter().map(|error| error.to_f64().powi(2)).sum::<f64>() / errors.len() as f64)
    }
}

/// The result of a training run.
pub struct TrainingResult {
    /// The loss at step 1 and at every 50th step.
    pub losses: Vec<(usize, f64)>,
    /// The bits of every weight and bias.
    pub parameters: Vec<u32>,
}

pub fn train(device: &Device, from_graph: bool) -> Result<TrainingResult> {
    let stream = Stream::new(device)?;
    let mut model = Model::new(&stream)?;
    let mut graph = from_graph.then(|| Graph::capture(device, |stream| model.step(stream))).transpose()?;
    let mut losses = Vec::new();
    for step in 1..=STEPS {
        match &mut graph {
            Some(graph) => graph.launch(&stream)?,
            None => model.step(&stream)?,
        }
        if step == 1 || step % 50 == 0 {
            losses.push((step, model.compute_mean_squared_error(&stream)?));
        }
    }
    let mut parameters = Vec::new();
    for buffer in [&model.first.master, &model.first.bias, &model.second.master, &model.second.bias] {
        parameters.extend(buffer.to_vec(&stream)?.into_iter().map(f32::to_bits));
    }
    Ok(TrainingResult { losses, parameters })
}
