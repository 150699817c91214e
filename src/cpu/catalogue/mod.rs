//! Every CPU kernel and fast path, declared once, and the selection that follows from that.
//!
//! Q·K and P·V each get the cheapest kernel that takes their operands and supports all the
//! problem's features. The table in docs/cpu.md is generated from here.

#[cfg(test)]
mod tests;

use std::ffi::CStr;

use super::microkernels::{Microkernel, few_registers, many_rows, short_rows};
use super::{modifiers, topk};
use crate::error::{Error, Result, error};
use crate::feature::{Feature, Features};
use crate::isa::{Isa, Path};
use crate::problem::AttentionProblem;
use crate::request::Precision;
use crate::simd::Vector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Prefill,
    Decode,
    Backward,
}

/// What one of the two products multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operands {
    /// f32 or f16, or a mix of types.
    Floats,
    Bf16,
    /// In decode: bf16 by bf16, or by weights that a bf16 output lets be rounded, where a row of the
    /// cache is whole vectors of words.
    Bf16Pairs,
    /// An 8-bit cache, by floats.
    Bytes,
    /// int8 by int8, as stored or as `precision` asks.
    Int8,
    /// A cache in a block format, by floats.
    Blocks,
    /// The same, by queries or weights that `precision` allows to be quantised.
    Int8Blocks,
    /// The same, where the format's codes have four bits.
    Int8Nibbles,
}

/// The rows and keys of a register tile.
#[derive(Clone, Copy)]
pub struct Tile {
    /// `None` for a panel, whose rows depend on the vectors.
    #[cfg_attr(not(test), expect(dead_code, reason = "for the manual"))]
    pub rows: Option<usize>,
    /// Prefill pads keys, and V's channels, to a multiple of this.
    pub keys: usize,
    /// The words of each that one instruction multiplies.
    pub depth: usize,
}

pub struct Kernel {
    pub name: &'static CStr,
    pub family: Family,
    pub microkernel: Microkernel,
    paths: Paths,
    operands: &'static [Operands],
    pub tile: Tile,
    /// The time of a multiply-add, roughly, against the others of its family.
    cost: u32,
    /// The fewest rows that it is given. For prefill, the rows from which packing K and V beats
    /// decode, as measured on x86.
    pub min_rows: usize,
    features: Features,
}

/// A shortcut within a family's kernels, which some features rule out.
pub struct FastPath {
    pub name: &'static CStr,
    features: Features,
}

/// Features that only say where rows and keys are, or act on a finished row.
const LAYOUT: Features = Features::NONE.with(&[
    Feature::Lengths,
    Feature::StartPositions,
    Feature::RightBound,
    Feature::LeftBound,
    Feature::PackedQueries,
    Feature::PackedKeys,
    Feature::Pages,
    Feature::Sinks,
    Feature::LogSumExp,
    Feature::BatchInvariant,
]);

const GENERAL: Features = LAYOUT.with(modifiers::FEATURES).with(&[
    Feature::KeyLists,
    Feature::TopK,
    Feature::QuantizedQueries,
    Feature::QuantizedCache,
    Feature::NarrowerCache,
    Feature::BlockCache,
    Feature::ZeroPoints,
]);

/// Prefill on bf16 queries, which cannot carry the scale without a second rounding, folds it into
/// the exponential for free. Scores are then in other units, so nothing may modify them.
pub const FOLDED_SCALE: FastPath = FastPath {
    name: c"folded scale",
    features: LAYOUT.with(&[
        Feature::KeyLists,
        Feature::QuantizedCache,
        Feature::BlockCache,
        Feature::ZeroPoints,
    ]),
};

/// Decode reads a block's keys out of order, so a key may have no scale or bias of its own. Blocks
/// that a mask or a bound cuts keep their order.
pub const INTERLEAVED_STREAMS: FastPath = FastPath {
    name: c"interleaved streams",
    features: LAYOUT.with(&[
        Feature::Mask,
        Feature::Softcap,
        Feature::NonPositiveScale,
        Feature::MaskOfOtherType,
        Feature::QuantizedQueries,
        Feature::NarrowerCache,
        Feature::ZeroPoints,
    ]),
};

/// A set of paths.
#[derive(Clone, Copy)]
struct Paths(u16);

impl Paths {
    const ALL: Self = Self(u16::MAX);

    const fn of(paths: &[Path]) -> Self {
        match paths {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u16 | Self::of(rest).0),
        }
    }

    const fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    fn contains(self, path: Path) -> bool {
        self.0 >> path as u16 & 1 != 0
    }
}

const AMX: Paths = Paths::of(&[Path::Amx]);
const AVX2: Paths = Paths::of(&[Path::Avx2, Path::Avx2Vnni]);
const AVX512: Paths = Paths::of(&[Path::Avx512, Path::Avx512Vnni, Path::Avx512Bf16, Path::Amx]);
const WITHOUT_INT8_DOT: Paths = Paths::of(&[Path::Scalar, Path::Avx2, Path::Avx512, Path::Neon]);

/// Whether `V` is the vector of the [`AVX512`] paths. Code for those alone is built for no other.
pub const fn is_avx512<V: Vector>() -> bool {
    size_of::<V>() == 64
}

/// The same for the [`AVX2`] paths.
pub const fn is_avx2<V: Vector>() -> bool {
    size_of::<V>() == 32
}

const PREFILL: Kernel = Kernel {
    name: c"cpu-prefill-f32",
    family: Family::Prefill,
    microkernel: Microkernel::Fma,
    paths: Paths::ALL.without(AVX512),
    operands: &[Operands::Floats, Operands::Bf16, Operands::Bytes],
    tile: Tile { rows: None, keys: 8, depth: 1 },
    cost: 32,
    min_rows: 24,
    features: GENERAL.with(&[Feature::Dropout]),
};

const DECODE: Kernel = Kernel {
    name: c"cpu-decode-f32",
    family: Family::Decode,
    paths: Paths::ALL,
    operands: &[
        Operands::Floats,
        Operands::Bf16,
        Operands::Bf16Pairs,
        Operands::Bytes,
        Operands::Blocks,
        Operands::Int8Blocks,
        Operands::Int8Nibbles,
    ],
    tile: Tile { rows: Some(4), keys: 4, depth: 1 },
    min_rows: 1,
    features: GENERAL,
    ..PREFILL
};

const BACKWARD_FEATURES: Features = LAYOUT
    .without(Feature::Pages)
    .with(modifiers::FEATURES)
    .with(&[Feature::TopK, Feature::NarrowerCache, Feature::Dropout]);

const AMX_TILE: Tile = Tile { rows: Some(32), keys: 32, depth: 16 };
const MMLA_TILE: Tile = Tile { depth: 4, ..PREFILL.tile };

static KERNELS: [Kernel; 21] = [
    PREFILL,
    // Decode's tiles for many rows stay ahead for longer.
    Kernel { name: c"cpu-prefill-f32-avx512", paths: AVX512, min_rows: 60, ..PREFILL },
    Kernel {
        name: c"cpu-prefill-bf16",
        microkernel: Microkernel::Bf16,
        paths: Paths::of(&[Path::Avx512Bf16]),
        operands: &[Operands::Bf16],
        cost: 16,
        min_rows: 28,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-int16",
        microkernel: Microkernel::Int16,
        paths: WITHOUT_INT8_DOT,
        operands: &[Operands::Int8],
        cost: 24,
        min_rows: 28,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-int8",
        microkernel: Microkernel::Int8,
        paths: Paths::of(&[Path::Avx2Vnni, Path::Avx512Vnni, Path::Avx512Bf16, Path::NeonDotprod]),
        operands: &[Operands::Int8],
        cost: 8,
        min_rows: 28,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-amx-f32",
        microkernel: Microkernel::AmxF32,
        paths: AMX,
        operands: &[Operands::Floats, Operands::Bytes],
        tile: Tile { depth: 1, ..AMX_TILE },
        cost: 16,
        min_rows: 60,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-amx-bf16",
        microkernel: Microkernel::AmxBf16,
        paths: AMX,
        operands: &[Operands::Bf16],
        tile: AMX_TILE,
        cost: 2,
        min_rows: 12,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-amx-int8",
        microkernel: Microkernel::AmxInt8,
        paths: AMX,
        operands: &[Operands::Int8],
        tile: AMX_TILE,
        cost: 1,
        min_rows: 12,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-bfmmla",
        microkernel: Microkernel::Bfmmla,
        paths: Paths::of(&[Path::NeonBf16]),
        operands: &[Operands::Bf16],
        tile: MMLA_TILE,
        cost: 9,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-prefill-i8mm",
        microkernel: Microkernel::Smmla,
        paths: Paths::of(&[Path::NeonI8mm, Path::NeonBf16]),
        operands: &[Operands::Int8],
        tile: MMLA_TILE,
        cost: 5,
        min_rows: 28,
        ..PREFILL
    },
    DECODE,
    Kernel {
        name: c"cpu-decode-short-rows",
        microkernel: Microkernel::ShortRows,
        paths: AVX512,
        operands: &[Operands::Floats, Operands::Bf16, Operands::Bf16Pairs],
        cost: 24,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-f32-avx2",
        microkernel: Microkernel::FewRegisters,
        paths: AVX2,
        operands: &[Operands::Floats, Operands::Bf16, Operands::Bf16Pairs],
        tile: Tile { rows: Some(3), keys: 4, depth: 1 },
        cost: 24,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-many-rows",
        microkernel: Microkernel::ManyRows,
        paths: AVX512,
        tile: Tile { rows: Some(24), keys: 4, depth: 1 },
        cost: 20,
        min_rows: many_rows::MIN_ROWS,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-bf16",
        microkernel: Microkernel::Bf16,
        paths: Paths::of(&[Path::Avx512Bf16]),
        operands: &[Operands::Bf16Pairs],
        tile: Tile { rows: Some(24), keys: 4, depth: 1 },
        cost: 16,
        min_rows: 5,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-int16",
        microkernel: Microkernel::Int16,
        paths: WITHOUT_INT8_DOT,
        operands: &[Operands::Int8],
        cost: 24,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-int8",
        microkernel: Microkernel::Int8,
        paths: Paths::ALL.without(WITHOUT_INT8_DOT),
        operands: &[Operands::Int8, Operands::Int8Blocks, Operands::Int8Nibbles],
        cost: 8,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-maddubs",
        microkernel: Microkernel::Maddubs,
        paths: Paths::of(&[Path::Avx2]),
        operands: &[Operands::Int8Nibbles],
        cost: 16,
        ..DECODE
    },
    Kernel {
        name: c"cpu-decode-int16-blocks",
        microkernel: Microkernel::Int16,
        paths: Paths::of(&[Path::Avx2]),
        operands: &[Operands::Int8Blocks],
        tile: Tile { keys: 2, ..DECODE.tile },
        cost: 24,
        ..DECODE
    },
    Kernel {
        name: c"cpu-backward-f32",
        family: Family::Backward,
        paths: Paths::ALL,
        operands: &[Operands::Floats],
        min_rows: 1,
        features: BACKWARD_FEATURES,
        ..PREFILL
    },
    Kernel {
        name: c"cpu-backward-amx",
        family: Family::Backward,
        microkernel: Microkernel::AmxF32,
        paths: AMX,
        operands: &[Operands::Floats],
        tile: AMX_TILE,
        cost: 16,
        min_rows: 1,
        features: BACKWARD_FEATURES,
    },
];

/// A set of kernels: bit `i` stands for `KERNELS[i]`.
#[derive(Clone, Copy)]
pub struct Kernels(u32);

impl Kernels {
    pub fn of_isa(isa: Isa) -> Self {
        Self(u32::MAX).filter(|kernel| kernel.paths.contains(isa.path()))
    }

    /// Those of a family that can multiply `operands` for a problem that needs `features`. Refuses
    /// if there is none.
    #[inline]
    pub fn candidates(
        self,
        family: Family,
        operands: Operands,
        features: Features,
    ) -> Result<Self> {
        let typed =
            self.filter(|kernel| kernel.family == family && kernel.operands.contains(&operands));
        match typed.filter(|kernel| features.is_within(kernel.features)) {
            Self(0) => Err(typed.refusal(features)),
            candidates => Ok(candidates),
        }
    }

    pub fn without(self, microkernel: Microkernel) -> Self {
        self.filter(|kernel| kernel.microkernel != microkernel)
    }

    /// The cheapest of some prefill or backward [`Self::candidates`].
    pub fn cheapest(self) -> &'static Kernel {
        self.iter().min_by_key(|kernel| kernel.cost).expect("candidates are never none")
    }

    /// The cheapest of some decode [`Self::candidates`], for `rows` queries and cache rows of
    /// `vectors`.
    #[inline]
    pub fn cheapest_for(self, rows: usize, vectors: usize) -> &'static Kernel {
        let fits = |kernel: &&Kernel| match kernel.microkernel {
            Microkernel::ShortRows => short_rows::fits(rows, vectors),
            Microkernel::FewRegisters => few_registers::fits(vectors),
            _ => rows.max(1) >= kernel.min_rows,
        };
        let cheapest = self.iter().filter(fits).min_by_key(|kernel| kernel.cost);
        cheapest.expect("a specialized kernel supports no more than the general one")
    }

    #[cold]
    fn refusal(self, features: Features) -> Error {
        let missing = self.iter().fold(features, |left, kernel| left.outside(kernel.features));
        match missing {
            Features::NONE => error!(Unsupported, "no CPU kernel supports all of {features}"),
            _ => error!(Unsupported, "no CPU kernel supports {missing}"),
        }
    }

    #[inline(always)]
    fn filter(self, keep: impl Fn(&Kernel) -> bool) -> Self {
        let kept = KERNELS.iter().enumerate().map(|(i, kernel)| u32::from(keep(kernel)) << i);
        Self(self.0 & kept.sum::<u32>())
    }

    #[inline(always)]
    fn iter(mut self) -> impl Iterator<Item = &'static Kernel> {
        std::iter::from_fn(move || {
            let kernel = KERNELS.get(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(kernel)
        })
    }
}

impl FastPath {
    pub fn supports(&self, features: Features) -> bool {
        features.is_within(self.features)
    }
}

/// Refuses the precisions that no CPU kernel has.
pub fn check_precision(problem: &AttentionProblem) -> Result<()> {
    let name = match problem.precision {
        Precision::Exact | Precision::Int8 => return Ok(()),
        Precision::Int8Fp8 => "int8+fp8",
        Precision::Fp8 => "fp8",
    };
    Err(error!(Unsupported, "precision {name} needs a Hopper GPU; the CPU has exact and int8"))
}

/// Refuses a top-k that only decode could make, for a call that needs prefill's.
pub fn check_top_k_in_prefill(problem: &AttentionProblem) -> Result<()> {
    let (keys, most) = (problem.max_kv_len, topk::MAX_PREFILL_KEYS);
    if problem.dynamic_mask.is_some() && keys > most {
        return Err(error!(
            Unsupported,
            "key_scores has {keys} keys; expected up to {most} in a backward pass or beside dropout"
        ));
    }
    Ok(())
}

/// Notes for the catalogue's test that this thread runs a kernel or a fast path. Otherwise nothing.
#[inline(always)]
pub fn record_use(_name: &'static CStr) {
    #[cfg(test)]
    tests::USED.with_borrow_mut(|used| used.insert(_name));
}
