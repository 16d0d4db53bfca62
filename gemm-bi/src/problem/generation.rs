//! The generations of tensor cores.

/// GPUs whose tensor cores round identically.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Generation {
    /// sm_80, sm_86 and sm_89.
    Ampere,
    /// sm_90.
    Hopper,
    /// sm_100 and sm_120. They give Hopper's bits, except that fp8 always runs as
    /// [`MathMode::Widened`](crate::MathMode::Widened).
    Blackwell,
}

impl Generation {
    /// `None` if the CPU reference has no model of this compute capability.
    pub const fn of(major: u32, minor: u32) -> Option<Self> {
        match (major, minor) {
            (8, 0 | 6 | 9) => Some(Self::Ampere),
            (9, 0) => Some(Self::Hopper),
            (10 | 12, 0) => Some(Self::Blackwell),
            _ => None,
        }
    }
}
