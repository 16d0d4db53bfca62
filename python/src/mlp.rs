//! The GEMMs with an MLP epilogue, on tensors.

use gemm_bi::reference::{self, HostMatrix};
use gemm_bi::{Generation, MlpInputs, MlpPlan, Order, Output, Preference};
use pyo3::prelude::*;

use crate::Object;
use crate::backend::{Backend, with_workspace};
use crate::error::{Result, reject};
use crate::gemm::infer_shape;
use crate::numerics::{parse_activation, parse_math};
use crate::tensor::{Grouping, Matrix, Tensor, view_optional};

/// The math mode, the segment length, the result's type and the activation.
type Options<'py> = (String, usize, Option<Object<'py>>, Option<String>);

struct Operands<'py> {
    is_gate: bool,
    /// A, B, and the up weights or Z.
    inputs: [Matrix<'py>; 3],
    offsets: Option<Matrix<'py>>,
    /// D, and any pre-activation.
    outputs: Vec<Matrix<'py>>,
}

impl<'py> Operands<'py> {
    fn view_output(&self) -> gemm_bi::Result<Output<'_>> {
        let mut output = Output::new(self.outputs[0].view_mut()?);
        output = self
            .outputs
            .get(1)
            .map(Matrix::view_mut)
            .transpose()?
            .into_iter()
            .fold(output, Output::keep_pre_activation);
        Ok(view_optional(&self.offsets, Matrix::view)?.into_iter().fold(output, Output::offsets))
    }

    fn run_on_reference(&self, generation: Generation, plan: &MlpPlan) -> Result<()> {
        let inputs = self.inputs.iter().map(Matrix::view_on_host).collect::<gemm_bi::Result<Vec<HostMatrix<'_>>>>()?;
        let (inputs, offsets) = (
            [0, 1, 2].map(|index| &inputs[index]),
            view_optional(&self.offsets, |offsets| offsets.view_on_host()?.to_vec())?,
        );
        let compute =
            || reference::mlp_gemm(generation, plan.descriptor(), plan.epilogue(), inputs, offsets.as_deref());
        let results = self.inputs[0].tensor.object.py().detach(compute)?;
        for (output, result) in self.outputs.iter().zip([results.d].into_iter().chain(results.pre_activation)) {
            output.tensor.object.call_method0("zero_")?;
            output.store_on_host(&result)?;
        }
        Ok(())
    }

    fn run(self, (math, segment, _, activation): &Options<'py>) -> Result<Vec<Object<'py>>> {
        let [a, b, up_or_z] = &self.inputs;
        let (backend, output) = (Backend::select(&a.tensor)?, self.view_output()?);
        let build_inputs = if self.is_gate { MlpInputs::gate } else { MlpInputs::gradient };
        let inputs = build_inputs(a.view()?, b.view()?, up_or_z.view()?);
        let descriptor = (inputs.describe_gemm(parse_math(math, a.tensor.element)?, &output))
            .with_segment(*segment)
            .with_activation(parse_activation(activation.as_deref())?);
        let plan = MlpPlan::select_for(backend.get_device_info(), &descriptor, &Preference::default(), inputs)?;
        match backend {
            Backend::Gpu(stream) => {
                with_workspace(&a.tensor, plan.workspace_size(), |workspace| {
                    plan.run(&stream, inputs, output, workspace)
                })?;
                for (offsets, output) in self.offsets.iter().cycle().zip(&self.outputs) {
                    gemm_bi::zero_ungrouped_rows(&stream, offsets.view()?, output.view_mut()?)?;
                }
            }
            Backend::Reference(_, generation) => self.run_on_reference(generation, &plan)?,
        }
        Ok(self.outputs.into_iter().map(|output| output.tensor.object).collect())
    }
}

/// The operands that both epilogues have.
struct Layer<'py> {
    /// If so, B is the weight's transpose.
    is_gate: bool,
    a: Tensor<'py>,
    weight: Tensor<'py>,
    offsets: Option<Tensor<'py>>,
    /// The shape of `a` without K.
    outer_shape: Vec<usize>,
}

impl<'py> Layer<'py> {
    fn new(a: Tensor<'py>, weight: Object<'py>, offsets: Option<Object<'py>>, is_gate: bool) -> Result<Self> {
        let weight = a.wrap_operand("the weight", weight)?;
        let offsets = offsets.map(|offsets| a.wrap_operand("offs", offsets.call_method0("contiguous")?)).transpose()?;
        if weight.get_rank() != 2 + usize::from(offsets.is_some()) {
            return reject(format!(
                "the weight has shape {:?}, but must have 2 dimensions, or 3 with offs",
                weight.shape
            ));
        }
        let (mut outer_shape, _) = infer_shape(&a.shape, &weight.shape, is_gate, offsets.as_ref())?;
        outer_shape.pop();
        Ok(Self { is_gate, a, weight, offsets, outer_shape })
    }

    /// Allocates an output for each of `widths`.
    fn into_operands(
        self,
        [b, up_or_z]: [Matrix<'py>; 2],
        widths: &[usize],
        out_dtype: Option<&Object<'py>>,
    ) -> Result<Operands<'py>> {
        let allocate = |&width| {
            self.a
                .allocate("the result", &[&self.outer_shape[..], &[width]].concat(), out_dtype)?
                .into_matrix(Tensor::group_as_rows)
        };
        Ok(Operands {
            is_gate: self.is_gate,
            outputs: widths.iter().map(allocate).collect::<Result<_>>()?,
            inputs: [self.a.into_matrix(Tensor::group_as_rows)?, b, up_or_z],
            offsets: self.offsets.map(|offsets| offsets.into_matrix(Tensor::group_as_rows)).transpose()?,
        })
    }
}

/// Copies a column-major matrix. Vectors and empty matrices have both orders.
fn to_row_major<'py>(matrix: Matrix<'py>, group: fn(&Tensor<'py>) -> Grouping) -> Result<Matrix<'py>> {
    match matrix.layout.order {
        Order::RowMajor => Ok(matrix),
        Order::ColMajor => {
            Tensor::new(matrix.tensor.name, matrix.tensor.object.call_method0("contiguous")?)?.into_matrix(group)
        }
    }
}

/// The two halves of a stacked matrix's rows.
fn unstack(stacked: Matrix<'_>) -> Result<[Matrix<'_>; 2]> {
    let output_count = stacked.layout.rows;
    if !output_count.is_multiple_of(2) {
        return reject(format!("the stacked weight has {output_count} outputs, but must have an even number"));
    }
    let mut gate = stacked;
    gate.layout.rows /= 2;
    let mut up = gate.clone();
    if !gate.layout.is_empty() {
        up.tensor.data =
            up.tensor.data.wrapping_byte_add(gate.layout.rows * gate.layout.strides().0 * gate.tensor.element.size());
    }
    Ok([gate, up])
}

/// `activation(x·gateᵀ) ⊙ (x·upᵀ)`, and with `keeps_pre_activation` also both GEMMs' results, side by side.
///
/// Without `up`, `gate` holds the gate weights and then the up weights. The shapes are otherwise those of `gemm`.
#[pyfunction]
pub fn gated_gemm<'py>(
    x: Object<'py>,
    gate: Object<'py>,
    up: Option<Object<'py>>,
    offsets: Option<Object<'py>>,
    options: Options<'py>,
    keeps_pre_activation: bool,
) -> Result<Vec<Object<'py>>> {
    let layer = Layer::new(Tensor::new("x", x)?, gate, offsets, true)?;
    let gate = layer.weight.clone().into_matrix(Tensor::group_as_batch)?;
    let weights = match up.map(|up| layer.a.wrap_operand("the up weight", up)).transpose()? {
        None => unstack(gate)?,
        Some(up) if up.shape != layer.weight.shape => {
            return reject(format!(
                "the up weight has shape {:?}, but the gate weight has {:?}",
                up.shape, layer.weight.shape
            ));
        }
        Some(up) => match up.into_matrix(Tensor::group_as_batch)? {
            up if up.layout.order == gate.layout.order => [gate, up],
            up => [to_row_major(gate, Tensor::group_as_batch)?, to_row_major(up, Tensor::group_as_batch)?],
        },
    };
    let n = weights[0].layout.rows;
    let widths = &[n, 2 * n][..1 + usize::from(keeps_pre_activation)];
    layer.into_operands(weights.map(Matrix::transposed), widths, options.2.as_ref())?.run(&options)
}

/// The gradient of the pre-activation `z`, from that of the next layer's result and that layer's `weight`.
#[pyfunction]
pub fn gradient_gemm<'py>(
    dy: Object<'py>,
    weight: Object<'py>,
    z: Object<'py>,
    offsets: Option<Object<'py>>,
    options: Options<'py>,
) -> Result<Object<'py>> {
    let layer = Layer::new(Tensor::new("dy", dy)?, weight, offsets, false)?;
    let z = to_row_major(layer.a.wrap_operand("z", z)?.into_matrix(Tensor::group_as_rows)?, Tensor::group_as_rows)?;
    let (b, width) = (layer.weight.clone().into_matrix(Tensor::group_as_batch)?, z.layout.cols);
    let operands = layer.into_operands([b, z], &[width], options.2.as_ref())?;
    Ok(operands.run(&options)?.remove(0))
}
