//! `matmul` and its gradients.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use fastrand::Rng;
use gemm_bi::{MathMode, Semiring};
use gemm_bi_candle::{matmul, matmul_with_math};

use crate::support::{
    MODES, assert_same_bits, generate_tensor, multiply_on_cpu, open_gpu, poison_pool, upload_with_random_strides,
};

/// The result's batch dimensions, and shapes of A and B that broadcast to them.
fn sample_shapes(rng: &mut Rng) -> [Vec<usize>; 3] {
    let batch = Vec::from_iter((0..rng.usize(0..4)).map(|_| rng.usize(1..4)));
    let [m, n, k] = [40, 40, 150].map(|max| if rng.u8(0..5) == 0 { 1 } else { rng.usize(1..max) });
    let [a, b] = [[m, k], [k, n]].map(|matrix| {
        let kept = &batch[rng.usize(0..=batch.len())..];
        Vec::from_iter(kept.iter().map(|&extent| if rng.bool() { extent } else { 1 }).chain(matrix))
    });
    let shape = gemm_bi::product_shape(&a, &b).unwrap();
    [shape[..shape.len() - 2].to_vec(), a, b]
}

#[test]
fn random_shapes_and_strides_match_the_reference() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(1));
    for (dtype, math) in MODES.into_iter().cycle().take(140) {
        let [batch, a_shape, b_shape] = sample_shapes(rng);
        let (a, b) = (generate_tensor(rng, dtype, &a_shape)?, generate_tensor(rng, dtype, &b_shape)?);
        let count = batch.iter().product();
        let list_matrices = |tensor: &Tensor| {
            let matrix = &tensor.dims()[tensor.rank() - 2..];
            tensor.broadcast_as([&batch, matrix].concat())?.reshape([&[count], matrix].concat())
        };
        let (a_matrices, b_matrices) = (list_matrices(&a)?, list_matrices(&b)?);
        let products = (0..count).map(|index| multiply_on_cpu(&a_matrices.get(index)?, &b_matrices.get(index)?, math));
        let expected = Tensor::stack(&products.collect::<Result<Vec<_>>>()?, 0)?;
        let expected = expected.reshape([&batch, &expected.dims()[1..]].concat())?;

        let (a, b) = (upload_with_random_strides(rng, &a, &gpu)?, upload_with_random_strides(rng, &b, &gpu)?);
        poison_pool(&gpu)?;
        assert_same_bits(&matmul_with_math(&a, &b, math)?, &expected, (math, a.layout(), b.layout()));
    }
    Ok(())
}

#[test]
fn vectors_and_repeated_elements_match_the_reference() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(2));
    for (dtype, math) in &MODES[..4] {
        let (vector, matrix) = (generate_tensor(rng, *dtype, &[1, 70])?, generate_tensor(rng, *dtype, &[70, 70])?);
        let (v, m) = (vector.get(0)?.to_device(&gpu)?, matrix.to_device(&gpu)?);
        assert_same_bits(&matmul(&v, &m)?, &multiply_on_cpu(&vector, &matrix, *math)?.squeeze(0)?, "v·M");
        assert_same_bits(&matmul(&m, &v)?, &multiply_on_cpu(&matrix, &vector.t()?, *math)?.squeeze(1)?, "M·v");
        assert_same_bits(&matmul(&v, &v)?, &multiply_on_cpu(&vector, &vector.t()?, *math)?.reshape(())?, "v·v");
        for source in [v.clone(), v.unsqueeze(1)?, v.get(3)?] {
            let repeated = source.broadcast_as((70, 70))?;
            let expected = multiply_on_cpu(&repeated, &repeated, *math)?;
            assert_same_bits(&matmul(&repeated, &repeated)?, &expected, repeated.layout());
        }
    }
    Ok(())
}

#[test]
fn an_empty_dimension_gives_an_empty_result_or_zeros() -> Result<()> {
    let gpu = open_gpu();
    let ones = Tensor::ones((2, 8, 8), DType::BF16, &gpu)?;
    for [batch, m, n, k] in [[0, 3, 4, 5], [2, 0, 4, 5], [2, 3, 0, 5], [2, 3, 4, 0]] {
        let take_last =
            |rows, cols| ones.narrow(0, 2 - batch, batch)?.narrow(1, 8 - rows, rows)?.narrow(2, 8 - cols, cols);
        poison_pool(&gpu)?;
        let expected = Tensor::zeros((batch, m, n), DType::BF16, &Device::Cpu)?;
        assert_same_bits(&matmul(&take_last(m, k)?, &take_last(k, n)?)?, &expected, [batch, m, n, k]);
    }
    Ok(())
}

#[test]
fn a_semiring_matches_the_reference() -> Result<()> {
    let (gpu, math) = (open_gpu(), MathMode::Semiring(Semiring::MinPlus));
    let a = generate_tensor(&mut Rng::with_seed(3), DType::F32, &[50, 50])?.to_device(&gpu)?;
    assert_same_bits(&matmul_with_math(&a, &a, math)?, &multiply_on_cpu(&a, &a, math)?, math);
    Ok(())
}

/// The gradients of `a` and `b` on `device`, when that of their product is `dy`.
fn compute_gradients(
    [a, b, dy]: [&Tensor; 3],
    device: &Device,
    multiply: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<[Tensor; 2]> {
    let (a, b) = (Var::from_tensor(&a.to_device(device)?)?, Var::from_tensor(&b.to_device(device)?)?);
    let gradients = multiply(&a, &b)?.mul(&dy.to_device(device)?)?.backward()?;
    Ok([a, b].map(|variable| gradients.get(&variable).unwrap().clone()))
}

/// Small integers make every sum exact, so the order of candle's own sums does not matter.
#[test]
fn broadcast_gradients_equal_those_of_candle_on_integers() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(4));
    for _ in 0..60 {
        let [_, a_shape, b_shape] = sample_shapes(rng);
        let dy_shape = gemm_bi::product_shape(&a_shape, &b_shape).unwrap();
        let [a, b, dy] =
            [&a_shape, &b_shape, &dy_shape].map(|shape| (generate_tensor(rng, DType::F32, shape)? * 4.0)?.round());
        let tensors = [&a?, &b?, &dy?];
        let expected = compute_gradients(tensors, &Device::Cpu, |a, b| {
            a.unsqueeze(a.rank())?.broadcast_mul(&b.unsqueeze(b.rank() - 2)?)?.sum(D::Minus2)
        })?;
        for (actual, expected) in compute_gradients(tensors, &gpu, matmul)?.iter().zip(&expected) {
            assert_same_bits(actual, expected, (&a_shape, &b_shape));
        }
    }
    Ok(())
}

#[test]
fn the_gradient_of_a_shared_matrix_is_one_gemm() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(5));
    for (dtype, math) in MODES {
        let [a, b, dy] =
            [&[3, 17, 40][..], &[40, 24], &[3, 17, 24]].map(|shape| generate_tensor(rng, dtype, shape).unwrap());
        let [da, db] = compute_gradients([&a, &b, &dy], &gpu, |a, b| matmul_with_math(a, b, math))?;
        let (a, dy) = (a.flatten_to(1)?, dy.flatten_to(1)?);
        assert_same_bits(&da.flatten_to(1)?, &multiply_on_cpu(&dy, &b.t()?, math)?, ("dA", math));
        assert_same_bits(&db, &multiply_on_cpu(&a.t()?, &dy, math)?, ("dB", math));
    }
    Ok(())
}
