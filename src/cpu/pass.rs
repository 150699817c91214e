//! How the kernels make clean data pay nothing for hidden garbage and for overflow.

/// Clean data takes one pass over its keys. Rows whose outputs a pass leaves infinite or NaN take
/// the next, so even a NaN that a row really sees costs only three.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Fast,
    /// Keeps out hidden values that are not finite. Otherwise its bits are the fast pass's.
    Careful,
    /// As `Careful`, with the outputs in a unit so large that they cannot overflow.
    Rescaled,
}

impl Pass {
    /// What the outputs are counted in. The large unit exceeds any sum of weights: 2^31 keys of
    /// 2^8.
    pub fn unit(self) -> f32 {
        if self == Self::Rescaled { (1u64 << 40) as f32 } else { 1.0 }
    }

    /// `hid_values` says whether this pass met a block with keys that some row does not see.
    pub fn next(self, hid_values: bool) -> Self {
        if self == Self::Fast && hid_values { Self::Careful } else { Self::Rescaled }
    }
}
