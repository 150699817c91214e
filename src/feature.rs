//! The features that a problem can need and a kernel can support.
//!
//! The build script reads this file too, so it uses nothing else in the crate.

use std::fmt;

macro_rules! features {
    (
        $($feature:ident => $name:literal,)+
        --- $($training_feature:ident => $training_name:literal,)+
        --- $($cuda_feature:ident => $cuda_name:literal,)+
    ) => {
        /// Something beyond dense attention on float tensors. A kernel that does not declare it is
        /// never given a problem that needs it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Feature {
            $($feature,)+
            $($training_feature,)+
            $($cuda_feature,)+
        }

        impl Feature {
            /// Those that a problem reports, and that every device serves.
            pub const ALL: &[Self] = &[$(Self::$feature,)+];
            /// Those that it reports too, but that no decode kernel serves.
            pub const OF_TRAINING: &[Self] = &[$(Self::$training_feature,)+];
            /// The layouts and ranges that only the CUDA kernels tell apart.
            pub const OF_CUDA: &[Self] = &[$(Self::$cuda_feature,)+];

            /// What refusals and the manual call it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$feature => $name,)+
                    $(Self::$training_feature => $training_name,)+
                    $(Self::$cuda_feature => $cuda_name,)+
                }
            }
        }
    };
}

features! {
    Lengths => "kv_lens",
    StartPositions => "start_positions",
    RightBound => "causality or window_right",
    LeftBound => "window_left",
    PackedQueries => "q_offsets",
    PackedKeys => "k_offsets",
    Pages => "page_table",
    Mask => "attn_mask",
    MaskOfOtherType => "a 16-bit attn_mask of another type than out",
    Softcap => "softcap",
    NonPositiveScale => "a scale of 0 or less",
    Sinks => "sinks",
    LogSumExp => "lse",
    KeyScores => "key_scores",
    TopK => "a keep below the cache's length",
    KeyLists => "key_indices",
    QuantizedQueries => "an 8-bit q",
    QuantizedCache => "an 8-bit k or v",
    NarrowerCache => "a 16-bit k or v under an f32 out",
    BlockCache => "k or v in a block format",
    ZeroPoints => "zero points",
    BatchInvariant => "batch_invariant",

    ---

    Dropout => "dropout",

    ---

    UnalignedInputs => "unaligned rows of q, k or v",
    UnalignedOutput => "unaligned rows of out",
    BroadcastInputs => "a stride of 0 in q, k or v",
    PagesNotBy16 => "a page size that is no multiple of 16",
    PagesNotBy8 => "a page size that is no multiple of 8",
    PerRowMask => "an attn_mask that varies by row or head",
    UnalignedMask => "unaligned or strided rows of attn_mask",
    UnfoldableScale => "a scale outside 1e-30 to 1e30",
    TopKByRow => "top-k selection row by row",
}

/// A set of [`Feature`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    pub const NONE: Self = Self(0);

    /// This set, and those.
    pub const fn with(self, features: &[Feature]) -> Self {
        match features {
            [] => self,
            [first, rest @ ..] => Self(self.0 | 1 << *first as u32).with(rest),
        }
    }

    #[inline(always)]
    pub const fn with_if(self, feature: Feature, condition: bool) -> Self {
        Self(self.0 | (condition as u64) << feature as u32)
    }

    pub const fn without(self, feature: Feature) -> Self {
        Self(self.0 & !(1 << feature as u32))
    }

    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn contains(self, feature: Feature) -> bool {
        self.0 >> feature as u32 & 1 != 0
    }

    /// Those of this set that `supported` lacks.
    pub const fn outside(self, supported: Self) -> Self {
        Self(self.0 & !supported.0)
    }

    pub const fn is_within(self, supported: Self) -> bool {
        self.outside(supported).0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        let all = Feature::ALL.iter().chain(Feature::OF_TRAINING).chain(Feature::OF_CUDA);
        all.copied().filter(move |&feature| self.contains(feature))
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(i, feature)| {
            write!(f, "{}{}", if i == 0 { "" } else { ", " }, feature.name())
        })
    }
}
