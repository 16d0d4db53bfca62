//! Validates a descriptor's limits, types and mode.

use super::descriptor::{Activation, GemmDescriptor, Ragged};
use super::element::ElementType::{self, *};
use super::error::{Error, Result};
use super::fixed_point;
use super::layout::Order;
use super::math::MathMode;

fn format_types(types: &[ElementType]) -> String {
    let names = Vec::from_iter(types.iter().map(ElementType::to_string));
    match names.split_last() {
        None => "absent".into(),
        Some((last, [])) => last.clone(),
        Some((last, rest)) => format!("{} or {last}", rest.join(", ")),
    }
}

impl GemmDescriptor {
    /// The maximum K. For quantised integers, it is the largest at which no sum can overflow i32.
    pub fn max_k(&self) -> usize {
        let largest = |element: ElementType| {
            element
                .range()
                .filter(|_| self.is_quantised())
                .map_or(1, |range| range.start().unsigned_abs().max(*range.end() as u32))
        };
        (i32::MAX as usize / largest(self.input) as usize / largest(self.b_input) as usize).min(Self::MAX_EXTENT)
    }

    /// Checks the limits, and that the types and mode are compatible.
    pub fn validate(&self) -> Result<()> {
        self.check_limits()?;
        self.check_weights()?;
        self.check_types()?;
        self.check_indirect()?;
        self.check_epilogue_feature("an activation", self.activation != Activation::Identity)?;
        if self.math.semiring().is_some() && self.ragged.is_some() {
            return Err(Error::unsupported(format_args!("grouping {} GEMMs", self.math), "use a batch"));
        }
        if self.is_quantised() { self.check_quantised() } else { Ok(()) }
    }

    fn check_limits(&self) -> Result<()> {
        let Self { m, n, k, segment, .. } = *self;
        let at_most = |name, actual: usize, limit: usize| match actual > limit {
            true => Err(Error::invalid(name, actual, format_args!("at most {limit}"))),
            false => Ok(()),
        };
        for (name, extent) in [("m", m), ("n", n), ("k", k), ("the segment length", segment)] {
            at_most(name, extent, Self::MAX_EXTENT)?;
        }
        match self.ragged {
            None => at_most("the batch", self.batch, Self::MAX_BATCH)?,
            Some(_) => at_most("the number of groups", self.batch, Self::MAX_GROUPS)?,
        }
        for (name, rows, cols) in [("A", m, k), ("B", k, n), ("D", m * self.d_layout().batch, n)] {
            if rows.saturating_mul(cols) > Self::MAX_ELEMENTS {
                let expected = format_args!("at most {} elements", Self::MAX_ELEMENTS);
                return Err(Error::invalid(name, format_args!("{rows} × {cols}"), expected));
            }
        }
        // No plan needs more tiles than this. A kernel counts up to 32 groups past the last.
        let tiles_along_m = match self.ragged {
            None => m.div_ceil(32) * self.batch,
            Some(Ragged::M) => m / 32 + self.batch.min(m),
            Some(Ragged::K) => m.div_ceil(32) * (self.batch + 32),
        };
        at_most(
            "the number of 32 × 32 tiles of all GEMMs",
            tiles_along_m.saturating_mul(n.div_ceil(32)),
            Self::MAX_BATCH,
        )?;
        if segment == 0 || segment % 128 != 0 {
            return Err(Error::invalid("the segment length", segment, "a positive multiple of 128"));
        }
        if self.math == MathMode::FixedPoint && segment > fixed_point::MAX_SEGMENT {
            let expected = format_args!("at most {} in {} math", fixed_point::MAX_SEGMENT, self.math);
            return Err(Error::invalid("the segment length", segment, expected));
        }
        Ok(())
    }

    fn check_weights(&self) -> Result<()> {
        let Self { input, math, .. } = *self;
        match self.weights {
            Some(_) if !matches!(input, Bf16 | F16) => Err(Error::unsupported(
                format_args!("multiplying packed weights by {input} inputs"),
                "the activations must be bf16 or f16",
            )),
            Some(_) if math != MathMode::TensorCore => Err(Error::unsupported(
                format_args!("{math} math on packed weights"),
                format_args!("use {} math, or dequantize them first", MathMode::TensorCore),
            )),
            Some(_) if self.ragged == Some(Ragged::K) => {
                Err(Error::unsupported("grouping K of packed weights", "they can be batched, or grouped along M"))
            }
            _ => Ok(()),
        }
    }

    fn check_indirect(&self) -> Result<()> {
        match self.indirect {
            true if self.ragged.is_some() => Err(Error::unsupported("an indirect GEMM with groups", "use a batch")),
            true => self.check_listable("an indirect batch", "use a strided batch, with alpha and beta on the host"),
            false => Ok(()),
        }
    }

    /// Checks that the list kernels have this type and mode.
    pub(crate) fn check_listable(&self, feature: &str, remedy: &str) -> Result<()> {
        use MathMode::{Split, Strict, TensorCore, Tf32};
        if self.weights.is_some() {
            return Err(Error::unsupported(format_args!("{feature} of GEMMs on packed weights"), remedy));
        }
        (!self.is_quantised() && matches!(self.math, TensorCore | Strict | Tf32 | Split)).ok_or_else(|| {
            Error::unsupported(format_args!("{feature} of {} GEMMs in {} math", self.input, self.math), remedy)
        })
    }

    fn check_types(&self) -> Result<()> {
        let Self { input, math, .. } = *self;
        if !math.inputs().contains(&input) {
            let expected = format_args!("that mode is for {}", format_types(math.inputs()));
            return Err(Error::unsupported(format_args!("{math} math on {input} inputs"), expected));
        }
        self.check_epilogue_feature("a bias", self.bias.is_some())?;
        self.check_epilogue_feature("a block scale", self.block_scaled && math.semiring().is_some())?;
        for (name, actual, types) in [
            ("B operand", Some(self.b_input), self.b_inputs()),
            ("output", Some(self.output), self.outputs()),
            ("bias", self.bias, self.biases()),
        ] {
            if let Some(actual) = actual.filter(|actual| !types.contains(actual)) {
                let expected = format_args!("the {name} must be {}", format_types(types));
                return Err(Error::unsupported(format_args!("{actual} {name} with {input} inputs"), expected));
            }
        }
        if self.block_scaled && !input.is_fp8() {
            return Err(Error::unsupported(
                format_args!("scaling {input} inputs by blocks"),
                "that is for e4m3 or e5m2",
            ));
        }
        Ok(())
    }

    fn check_quantised(&self) -> Result<()> {
        let Self { m, n, k, input, b_input, .. } = *self;
        if k > self.max_k() {
            let expected = format_args!("at most {}, or a sum of {input} × {b_input} could overflow i32", self.max_k());
            return Err(Error::invalid("k", k, expected));
        }
        let packed =
            [("k", k, true), ("m", m, self.a_order == Order::ColMajor), ("n", n, self.b_order == Order::RowMajor)];
        if let Some((name, extent, _)) =
            packed.iter().find(|(_, extent, packed)| input == B1 && *packed && extent % 8 != 0)
        {
            return Err(Error::invalid(name, extent, "a multiple of 8, since bits are packed along it"));
        }
        match self.ragged {
            Some(Ragged::K) => {
                Err(Error::unsupported(format_args!("grouping K of {input} inputs"), "use bf16, f16, f32 or f64"))
            }
            Some(Ragged::M) if self.output.bits() == 4 && self.d_order == Order::ColMajor => Err(Error::unsupported(
                "grouping the rows of a column-major D of int4",
                "groups would share bytes; make it row-major",
            )),
            _ => Ok(()),
        }
    }

    /// Rejects `feature` of the epilogue if it `is_present`, and D holds exact sums or a semiring's result.
    pub(crate) fn check_epilogue_feature(&self, feature: &str, is_present: bool) -> Result<()> {
        match self.math.semiring() {
            Some(_) if is_present => Err(Error::unsupported(
                format_args!("{feature} with {} math", self.math),
                "a semiring GEMM takes only C, with a beta of 1",
            )),
            None if is_present && self.output == I32 => Err(Error::unsupported(
                format_args!("{feature} with an i32 output"),
                "i32 holds the exact sums, and takes only C, with a beta of 1",
            )),
            _ => Ok(()),
        }
    }
}
