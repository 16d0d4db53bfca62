//! The compiled kernels and their traits.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use gemm_bi_sys as sys;

use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::element::{ElementType, get_abi_type};
use crate::problem::error::{Error, Result};
use crate::problem::layout::Order;
use crate::problem::math::{MathMode, Semiring};
use crate::problem::weight_format::{WeightCode, WeightFormat};

/// A kernel family, named for its mainloop. All families that serve a mode give the same bits in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Family {
    /// TMA loads, on sm_90: `wgmma`, and the Strict mode's arithmetic.
    Hopper,
    /// `cp.async` and `mma.sync`, on every architecture and at any alignment.
    Portable,
    /// Scalar operations on register tiles, for the Strict mode and the semirings on every architecture.
    Simt,
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Hopper => "hopper",
            Self::Portable => "portable",
            Self::Simt => "simt",
        })
    }
}

/// The kind of MLP epilogue that a kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fusion {
    /// B is the interleaved gate and up weights, so N is twice D's columns.
    Gate,
    Gradient,
}

/// One compiled kernel. Its name, through `Display`, is unique.
#[derive(Clone, Copy)]
pub struct Kernel(&'static Entry);

struct Entry {
    id: u32,
    traits: sys::gbi_kernel_traits,
    /// For mma_a and mma_b, by `ElementType`.
    inputs: [[Option<InputTraits>; ElementType::ALL.len()]; 2],
}

/// How a kernel reads an operand of one element type. See `gbi_input_traits`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InputTraits {
    pub stage_type: ElementType,
    pub major_orders: sys::gbi_major_order_support,
    pub piece_count: u8,
    pub value_shift: u8,
    /// The elements of `stage_type` in `block_k_bytes`.
    pub block_k: u32,
}

impl Entry {
    fn new(id: u32, traits: sys::gbi_kernel_traits) -> Self {
        let convert = |input: sys::gbi_input_traits| {
            let stage_type = ElementType::ALL.into_iter().find(|&element| get_abi_type(element) == input.stage_type);
            let sys::gbi_input_traits { major_orders, piece_count, value_shift, .. } = input;
            let stage_type = stage_type.filter(|_| input.is_supported)?;
            Some(InputTraits {
                stage_type,
                major_orders,
                piece_count: piece_count as u8,
                value_shift: value_shift as u8,
                block_k: traits.block_k_bytes * 8 / stage_type.bits() as u32,
            })
        };
        let inputs = traits
            .operands
            .map(|operand| ElementType::ALL.map(|element| convert(operand.inputs[get_abi_type(element) as usize])));
        Self { id, traits, inputs }
    }
}

static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    // SAFETY: these only read a static table.
    unsafe { (0..sys::gbi_get_kernel_count()).map(|id| Entry::new(id, sys::gbi_get_kernel_traits(id))).collect() }
});

pub(crate) fn get_arithmetic(device: &DeviceInfo, descriptor: &GemmDescriptor) -> sys::gbi_arithmetic {
    match (descriptor.get_math_on(device.major), descriptor.input) {
        (MathMode::Strict, ElementType::F64) => sys::GBI_FMA_64,
        (MathMode::Strict, _) => sys::GBI_FMA_32,
        (MathMode::Split, _) => sys::GBI_SPLIT,
        (MathMode::Exact | MathMode::Xor | MathMode::FixedPoint | MathMode::Semiring(Semiring::OrAnd), _) => {
            sys::GBI_INTEGER
        }
        (MathMode::Semiring(_), ElementType::F64) => sys::GBI_SEMIRING_F64,
        (MathMode::Semiring(_), ElementType::I32) => sys::GBI_SEMIRING_I32,
        (MathMode::Semiring(_), _) => sys::GBI_SEMIRING_F32,
        (MathMode::Widened, _) => sys::GBI_WIDENED_FP8,
        (MathMode::TensorCore, input) if input.is_fp8() => sys::GBI_NATIVE_FP8,
        (MathMode::TensorCore | MathMode::Tf32, _) => sys::GBI_TENSOR,
    }
}

/// Whether B is packed weights whose chunks are fragments of this GEMM, and hold all their scales.
fn can_dequantize_in_registers(descriptor: &GemmDescriptor) -> bool {
    // Except for e2m1 codes, the kernels load scales for two steps at once.
    let is_supported = |format: WeightFormat| {
        !format.has_act_order() && (format.group_size() >= 32 || format.code() == WeightCode::E2m1)
    };
    descriptor.b_order == Order::ColMajor && descriptor.weights.is_some_and(is_supported)
}

/// Fails if this build leaves out the Cargo feature that has the descriptor's kernels.
pub(crate) fn check_feature(device: &DeviceInfo, descriptor: &GemmDescriptor) -> Result<()> {
    let arithmetic = get_arithmetic(device, descriptor);
    let feature = match arithmetic {
        sys::GBI_FMA_32 | sys::GBI_FMA_64 | sys::GBI_SPLIT => "f32-f64",
        sys::GBI_INTEGER | sys::GBI_NATIVE_FP8 | sys::GBI_WIDENED_FP8 => "low-precision",
        sys::GBI_SEMIRING_F32 | sys::GBI_SEMIRING_F64 | sys::GBI_SEMIRING_I32 => "semirings",
        _ => "cuda",
    };
    Kernel::all().any(|kernel| kernel.get_traits().arithmetic == arithmetic).ok_or_else(|| {
        Error::unsupported(
            format_args!("{} math on {} inputs in this build", descriptor.math, descriptor.input),
            format_args!("enable gemm-bi's `{feature}` feature"),
        )
    })
}

impl Kernel {
    /// Every kernel in this build but the [fused](Self::all_fused) ones. It needs no GPU.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::list(None)
    }

    /// The fused kernels of [`MlpPlan`](crate::MlpPlan).
    pub fn all_fused() -> impl Iterator<Item = Self> + Clone {
        ENTRIES.iter().map(Self).filter(|kernel| kernel.get_fusion().is_some())
    }

    pub(crate) fn list(fusion: Option<Fusion>) -> impl Iterator<Item = Self> + Clone {
        ENTRIES.iter().map(Self).filter(move |kernel| kernel.get_fusion() == fusion)
    }

    #[inline]
    pub(crate) fn get_fusion(self) -> Option<Fusion> {
        let traits = self.get_traits();
        match traits.operands.iter().any(|operand| operand.is_gated) {
            true => Some(Fusion::Gate),
            false => traits.applies_gradient.then_some(Fusion::Gradient),
        }
    }

    /// Its mainloop.
    pub fn family(self) -> Family {
        match self.get_traits().family {
            sys::GBI_HOPPER => Family::Hopper,
            sys::GBI_PORTABLE => Family::Portable,
            _ => Family::Simt,
        }
    }

    /// Its maximum tile: block_m, block_n, and block_k in bytes. A warp split-K kernel, whose name has `-deep`, covers
    /// a larger block_m in warp tiles of this size.
    pub fn tile(self) -> [u32; 3] {
        let traits = self.get_traits();
        [traits.block_m, traits.block_n, traits.block_k_bytes]
    }

    /// Whether it runs only grouped GEMMs, whose groups are defined by offsets in device memory.
    pub fn is_ragged(self) -> bool {
        self.get_traits().scheduler_kind == sys::GBI_SCHEDULER_RAGGED
    }

    /// Whether it runs only a [`GemmList`](crate::GemmList).
    pub fn is_listed(self) -> bool {
        self.get_traits().scheduler_kind == sys::GBI_SCHEDULER_LIST
    }

    /// Whether it runs only on [packed weights](crate::PackedWeights), which it dequantizes in registers.
    #[inline]
    pub fn reads_packed_weights(self) -> bool {
        self.get_traits().operands[0].is_packed
    }

    /// Whether it reads only operands whose addresses and strides are multiples of 16 bytes. A plan repacks others.
    #[inline]
    pub fn requires_alignment(self) -> bool {
        self.get_traits().operands.iter().any(|operand| operand.requires_alignment)
    }

    /// Whether it computes the descriptor's type and mode on this device. The FixedPoint mode has no kernels of its own,
    /// and runs on those that serve s8.
    pub fn serves(self, device: &DeviceInfo, descriptor: &GemmDescriptor) -> bool {
        self.computes(get_arithmetic(device, descriptor), device)
            && [false, true].into_iter().any(|swap_ab| self.get_inputs(descriptor, swap_ab).is_some())
    }

    #[inline]
    pub(crate) fn computes(self, arithmetic: sys::gbi_arithmetic, device: &DeviceInfo) -> bool {
        self.get_traits().arithmetic == arithmetic && (device.sm90_kernels || self.family() != Family::Hopper)
    }

    /// How it reads mma_a and mma_b; `None` if it does not support their types.
    #[inline]
    pub(crate) fn get_inputs(self, descriptor: &GemmDescriptor, swap_ab: bool) -> Option<[InputTraits; 2]> {
        let gates_a = self.get_traits().operands[usize::from(swap_ab)].is_gated;
        if gates_a || self.reads_packed_weights() && !(swap_ab && can_dequantize_in_registers(descriptor)) {
            return None;
        }
        let is_boolean = descriptor.math == MathMode::Semiring(Semiring::OrAnd);
        let get_input = |mma_index: usize| {
            let element = [descriptor.input, descriptor.b_input][mma_index ^ usize::from(swap_ab)];
            self.0.inputs[mma_index][if is_boolean { ElementType::Bool } else { element } as usize]
        };
        Some([get_input(0)?, get_input(1)?])
    }

    pub(crate) fn uses_wgmma(self) -> bool {
        self.get_traits().uses_wgmma
    }

    /// Whether wgmma reads mma_a (0) or mma_b (1) from shared memory, which is then swizzled and not padded.
    #[inline]
    pub(crate) fn is_swizzled(self, mma_index: usize) -> bool {
        self.get_traits().operands[mma_index].swizzle_atom_count > 0
    }

    /// Whether it converts mma_a in registers, from where wgmma reads it.
    pub(crate) fn is_register_sourced(self) -> bool {
        self.uses_wgmma() && !self.is_swizzled(0)
    }

    /// Whether it multiplies only as many columns as a K-major mma_b tile has.
    pub(crate) fn has_variable_block_n(self) -> bool {
        self.get_traits().block_n_step < self.get_traits().block_n
    }

    pub(crate) fn get_id(self) -> u32 {
        self.0.id
    }

    #[inline]
    pub(crate) fn get_traits(self) -> &'static sys::gbi_kernel_traits {
        &self.0.traits
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.get_id() == other.get_id()
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.get_id().hash(state);
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let traits = self.get_traits();
        let [block_m, block_n, block_k_bytes] = self.tile();
        let arithmetic = match traits.arithmetic {
            sys::GBI_FMA_32 => "-f32",
            sys::GBI_FMA_64 => "-f64",
            sys::GBI_SPLIT => "-split",
            sys::GBI_SEMIRING_F32 => "-semiring-f32",
            sys::GBI_SEMIRING_F64 => "-semiring-f64",
            sys::GBI_SEMIRING_I32 => "-semiring-i32",
            sys::GBI_INTEGER if self.is_register_sourced() => "-int4",
            sys::GBI_INTEGER => "-int",
            sys::GBI_NATIVE_FP8 | sys::GBI_WIDENED_FP8 => "-fp8",
            _ if self.reads_packed_weights() => "-dequantize",
            _ if traits.operands[0].is_gated => "-gated-a",
            _ if traits.operands[1].is_gated => "-gated-b",
            _ if traits.applies_gradient => "-gradient",
            _ => "",
        };
        let warps = match (self.uses_wgmma(), traits.is_ping_pong) {
            (true, true) => "-alt".into(),
            (true, false) if traits.tma_store == sys::GBI_TMA_STORE_EVERY_TILE => "-store".into(),
            (true, false) => String::new(),
            (false, _) if traits.is_warp_split_k => "-deep".into(),
            (false, _) if traits.is_software_pipelined => format!("-{}w-pipelined", traits.math_warp_count),
            (false, _) => format!("-{}w", traits.math_warp_count),
        };
        let scheduler = match traits.scheduler_kind {
            sys::GBI_SCHEDULER_RAGGED => "-ragged",
            sys::GBI_SCHEDULER_LIST => "-listed",
            _ => "",
        };
        out.pad(&format!("{}{arithmetic}-{block_m}x{block_n}x{block_k_bytes}B{warps}{scheduler}", self.family()))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
