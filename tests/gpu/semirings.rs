//! The semirings, broadcasting, and the example.

#[path = "../../examples/shortest_paths/paths.rs"]
mod paths;

use anyhow::{Context, Result, ensure};
use gemm_bi::ElementType::{self, *};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    ArrayRef, DeviceBuffer, GemmDescriptor, GemmPlan, Layout, Linear, MathMode, Order, Preference, Semiring, Stream,
    WeightLayout, matmul, product_shape,
};
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::sampling::sample_choice;
use gemm_bi_harness::{fuzz, list_semiring_modes};
use rand::RngExt;

use crate::numerics::check_every_kernel;
use crate::{Suite, check_case};

type Test = fn(&Stream, GemmDescriptor) -> Result<()>;

pub(crate) fn add_tests(suite: &mut Suite) {
    let tests: [(&str, Test); 4] = [
        ("every_pair_of_special_values", check_special_pairs),
        ("tiny_and_empty_shapes", check_tiny_and_empty_shapes),
        ("a_row_is_the_same_in_any_batch", check_rows),
        ("partials_fold_to_the_same_bits", check_partials),
    ];
    for (name, test) in tests {
        suite.add(format!("semirings::{name}"), move |stream| {
            list_semiring_modes()
                .try_for_each(|(input, math)| test(stream, GemmDescriptor::new(0, 0, 0, input).with_math(math)))
        });
    }
    suite.add("semirings::integer_paths_of_every_size", check_integer_paths);
    suite.add("semirings::arrays_broadcast_as_in_numpy", check_broadcasting);
    suite.add("semirings::squaring_equals_floyd_warshall", |stream| {
        let edges = paths::generate_graph(333);
        let expected = paths::solve_by_floyd_warshall(&edges, 333);
        ensure!(expected.contains(&paths::NO_PATH) && edges.iter().any(|&weight| weight < 0));
        ensure!(paths::solve_by_squaring(stream, &edges, 333)? == expected);
        Ok(())
    });
}

/// The bits of zeros, limits, infinities and NaNs, of both signs, and of their neighbours.
fn list_special_values(element: ElementType) -> Vec<u64> {
    if element.bits() == 8 {
        return (0..256).collect();
    }
    let magnitudes = [0.0, 1.0, 268_435_456.0, 1_073_741_823.0, f64::INFINITY, f64::NAN];
    let encoded = magnitudes.into_iter().flat_map(|magnitude| [element.encode(magnitude), element.encode(-magnitude)]);
    encoded.flat_map(|bits| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)]).collect()
}

/// With K = 2, each element's second operand pair is another element's first, so the reduce operator also gets the
/// special results as operands.
fn check_special_pairs(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let values = list_special_values(descriptor.input);
    let count = values.len();
    for (k, c) in [(1, Addend::Absent), (2, Addend::Absent), (1, Addend::InPlace)] {
        let matrix = |cols, step: usize| {
            HostMatrix::from_bits(descriptor.input, Layout::row_major(count, cols), |_, row, col| {
                values[(row + step * col) % count]
            })
        };
        let case = Case { beta: 1.0, c, ..Case::new(descriptor.with_shape(count, count, k)) };
        let c = (c == Addend::InPlace).then(|| matrix(count, 1)).transpose()?;
        check_every_kernel(stream, &Inputs { a: matrix(k, 3)?, weights: matrix(k, 3)?, c, ..case.generate_inputs() })?;
    }
    Ok(())
}

fn check_tiny_and_empty_shapes(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    for (m, n, k) in [(1, 1, 1), (9, 1, 2048), (1, 9, 20_000), (20, 30, 104), (5, 7, 0), (0, 7, 8), (5, 0, 8)] {
        for order in [Order::RowMajor, Order::ColMajor] {
            let case = Case::with_all_operands(descriptor.with_shape(m, n, k).with_orders(order, order, order));
            check_case(stream, case, Placement::ALIGNED)?;
            check_case(stream, Case { beta: 0.0, ..case }, Placement::DENSE)?;
        }
    }
    Ok(())
}

fn check_rows(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let (max_rows, n) = (1100, 136);
    let inputs = Case::new(descriptor.with_shape(max_rows, n, 300).with_segment(128)).generate_inputs();
    let (expected, operands) = (inputs.compute_expected_on(stream)?.d, inputs.upload(stream, [Placement::DENSE; 6])?);
    let linear = Linear::new(WeightLayout::InOut).with_math(descriptor.math).with_segment(128);
    for m in [1, 2, 9, 17, 33, 128, 257, 1024] {
        let mut y = GuardedMatrix::poisoned(stream, descriptor.output, Layout::row_major(m, n), Placement::ALIGNED)?;
        linear.forward(stream, operands.a.view().rows(max_rows - m..max_rows)?, operands.b.view(), y.view_mut())?;
        y.verify(stream, &expected.part(max_rows - m..max_rows, 0..n)?)
            .with_context(|| format!("{m} rows of {descriptor:?}"))?;
    }
    Ok(())
}

fn check_partials(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let descriptor = descriptor.with_shape(33, 50, 2500).with_segment(1024);
    let inputs = Case::with_all_operands(descriptor).generate_inputs();
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    let plan = GemmPlan::select(stream.device().info(), &descriptor, &Preference::default())?;
    let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_bound())?;
    let mut partials = GuardedMatrix::poisoned(
        stream,
        descriptor.input.accumulator(),
        Layout::row_major(3 * 33, 50),
        Placement::ALIGNED,
    )?;
    plan.run_partials(stream, operands.a.view(), operands.b.view(), partials.view_mut(), Some(workspace.workspace()))?;
    plan.fold(stream, partials.view(), operands.get_arguments().1)?;
    operands.verify(&inputs.compute_expected_on(stream)?).with_context(|| format!("{descriptor:?}"))
}

/// The kernels use a fast path while every weight is small or `no_edge`. A large weight can end it at any K index.
fn check_integer_paths(stream: &Stream) -> Result<()> {
    let (small, size, k) = (1i32 << 28, 150, 700);
    for (semiring, no_edge) in [(Semiring::MinPlus, i32::MAX), (Semiring::MaxPlus, i32::MIN)] {
        let large_weights = [0, small, -small - 1, (1 << 30) - 1, 1 - (1 << 30), i32::MAX - 1, !no_edge];
        for (seed, large) in large_weights.into_iter().enumerate() {
            let rng = &mut fuzz::create_rng(seed as u64, 0);
            let mut matrix = || {
                let mut weights = vec![no_edge; size * k];
                for _ in 0..size * 25 {
                    weights[rng.random_range(0..size * k)] = sample_choice(&[small - 1, -small, 0, 7, -9], rng);
                }
                weights[rng.random_range(0..size * k)] = large;
                HostMatrix::from_fn(I32, size, k, |row, col| weights[row * k + col].into())
            };
            let case = Case::new(GemmDescriptor::new(size, size, k, I32).with_semiring(semiring));
            check_every_kernel(stream, &Inputs { a: matrix()?, weights: matrix()?, ..case.generate_inputs() })?;
        }
    }
    Ok(())
}

/// Reads a dense array at the trailing dimensions of `index`, broadcasting any extent of 1.
fn get_broadcast_element(values: &[i32], shape: &[usize], index: &[usize]) -> i32 {
    let trailing_index = &index[index.len() - shape.len()..];
    values[shape.iter().zip(trailing_index).fold(0, |flat, (extent, index)| flat * extent + index % extent)]
}

fn check_broadcasting(stream: &Stream) -> Result<()> {
    let math = MathMode::Semiring(Semiring::MinPlus);
    let shapes: [[&[usize]; 3]; 15] = [
        [&[2, 3], &[3, 2], &[]],
        [&[2, 3], &[3, 2], &[1]],
        [&[40, 3], &[3, 72], &[1, 1]],
        [&[4, 2, 3], &[4, 3, 5], &[4, 1, 1]],
        [&[4, 2, 3], &[3, 5], &[]],
        [&[2, 1, 5, 7], &[1, 2, 7, 4], &[4]],
        [&[3, 1, 2, 5, 7], &[4, 1, 7, 6], &[4, 1, 5, 1]],
        [&[6, 4, 1, 7], &[7, 9], &[6, 4, 1, 9]],
        [&[6, 4, 3, 7], &[6, 1, 7, 9], &[3, 9]],
        [&[2, 3, 5, 7], &[2, 3, 7, 1], &[2, 1, 5, 1]],
        [&[7], &[2, 3, 7, 4], &[3, 4]],
        [&[2, 3, 5, 7], &[7], &[2, 3, 5]],
        [&[7], &[7], &[]],
        [&[2, 5, 0], &[3, 1, 0, 4], &[5, 4]],
        [&[0, 5, 7], &[7, 4], &[4]],
    ];
    let rng = &mut fuzz::create_rng(1, 0);
    for [a_shape, b_shape, c_shape] in shapes {
        let shape = product_shape(a_shape, b_shape)?;
        let [a, b, c] = [a_shape, b_shape, c_shape]
            .map(|shape| Vec::from_iter((0..shape.iter().product()).map(|_: usize| rng.random_range(-999..999))));
        let (k, has_m, has_n) = (a_shape[a_shape.len() - 1], a_shape.len() > 1, b_shape.len() > 1);
        let compute_expected = |flat: usize| {
            let index = Vec::from_iter(
                (0..shape.len()).map(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis]),
            );
            let (outer, inner) = index.split_at(shape.len() - usize::from(has_m) - usize::from(has_n));
            let (row, col) = inner.split_at(has_m.into());
            let path = |k| {
                get_broadcast_element(&a, a_shape, &[outer, row, &[k]].concat())
                    + get_broadcast_element(&b, b_shape, &[outer, &[k], col].concat())
            };
            (0..k).map(path).fold(get_broadcast_element(&c, c_shape, &index), i32::min)
        };
        let mut expected = Vec::from_iter((0..shape.iter().product()).map(compute_expected));
        expected.push(-1);

        let [a, b, c] = [&a, &b, &c].map(|values| DeviceBuffer::from_slice(stream, values).unwrap());
        let mut d = DeviceBuffer::from_slice(stream, &vec![-1; expected.len()])?;
        matmul(stream, math, &a.array(a_shape)?, &b.array(b_shape)?, Some(&c.array(c_shape)?), d.row_mut())?;
        ensure!(d.to_vec(stream)? == expected, "{a_shape:?} by {b_shape:?}");
    }

    // Other strides, in another mode: every other matrix, times its own transpose.
    let (values, mut d) = (
        DeviceBuffer::from_slice(stream, &[1f32, 2., 3., 4., 0., 0., 0., 0., 5., 6., 7., 8.])?,
        DeviceBuffer::<f32>::zeros(stream, 8)?,
    );
    let a = ArrayRef::new(values.row(), &[2, 2, 2], &[8, 2, 1])?;
    matmul(stream, MathMode::Strict, &a, &a.clone().transposed(), None, d.row_mut())?;
    ensure!(d.to_vec(stream)? == [5., 11., 11., 25., 61., 83., 83., 113.]);
    Ok(())
}
