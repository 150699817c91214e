//! The terms in which the catalogue declares kernels.
//!
//! The build script reads this file too, so it uses nothing in the crate but the features.

use crate::feature::Features;

/// The kernels that one C++ template gives for each of `types` and each of `tiles`.
pub struct Family {
    #[allow(dead_code, reason = "the build script names the kernels after it")]
    pub name: &'static str,
    pub template: Template,
    pub types: &'static [Types],
    /// The family takes no problem that needs anything else.
    pub supports: Features,
    /// The family takes no problem that lacks one of these.
    pub requires: Features,
    /// Whether a tile also takes smaller heads than its own, by padding them with zeros.
    pub pads_heads: bool,
    /// In order of head size.
    pub tiles: &'static [Tile],
}

/// Decides the C++ function that the build instantiates, and the planner that launches it.
#[derive(Clone, Copy, Debug)]
pub enum Template {
    Sm90Prefill(Sm90Family),
    Sm80BasePrefill,
    Sm80Prefill,
    Sm80BaseDecode {
        /// It takes sequences of more than one query.
        multi_token: bool,
    },
    Sm80BlockDecode,
    Sm80Decode,
    Class(&'static Class),
}

/// The `Family` of cuda/sm90/config.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sm90Family {
    Base,
    KeyBias,
    Gather,
    Paged,
    Widening,
    Blocks,
    General,
}

/// A C++ class template that is a whole kernel. Its parameters are the C++ types of [`Types`], in
/// order; the tile's `key_dim`, `value_dim`, `rows`, `keys` and `stages`; and then `options`. It has
/// `kThreads`, `kBlocksPerSm`, `kSharedBytes`, a type `Argument` and `static run(const Argument&)`.
#[derive(Debug)]
#[allow(dead_code, reason = "the build script reads the names")]
pub struct Class {
    /// Under cuda/.
    pub header: &'static str,
    /// Within the namespace `sdpa`.
    pub name: &'static str,
    pub options: &'static [&'static str],
    pub architecture: Architecture,
    pub phase: Phase,
    /// The build asserts that the class agrees.
    pub block: fn(Types, &Tile) -> Block,
}

/// What a thread block is launched with.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "the build script reads it")]
pub struct Block {
    pub threads: usize,
    pub shared_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Compute capability 8.0 and later: the portable kernels.
    Sm80,
    /// Compute capability 9.0 alone: the Hopper kernels.
    Sm90,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A block takes a tile of rows and all their keys.
    Prefill,
    /// The keys of a few rows are split among blocks.
    Decode,
    /// One family takes all of a call's sequences, however many rows they have.
    Whole,
    /// The same, where they all have few keys.
    Short,
    /// The same, where they all have few tiles of rows.
    Step,
    Backward,
}

impl Template {
    pub const fn architecture(self) -> Architecture {
        match self {
            Self::Sm90Prefill(_) => Architecture::Sm90,
            Self::Sm80BasePrefill | Self::Sm80Prefill => Architecture::Sm80,
            Self::Sm80BaseDecode { .. } | Self::Sm80BlockDecode | Self::Sm80Decode => {
                Architecture::Sm80
            }
            Self::Class(class) => class.architecture,
        }
    }

    pub const fn phase(self) -> Phase {
        match self {
            Self::Sm90Prefill(_) | Self::Sm80BasePrefill | Self::Sm80Prefill => Phase::Prefill,
            Self::Sm80BaseDecode { .. } | Self::Sm80BlockDecode | Self::Sm80Decode => Phase::Decode,
            Self::Class(class) => class.phase,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    F32,
    F16,
    Bf16,
    /// F16 or Bf16, whichever the output is.
    Half,
    Int8,
    Fp8,
}

impl Type {
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 | Self::Half => 2,
            Self::Int8 | Self::Fp8 => 1,
        }
    }
}

/// The element types that a kernel is compiled for, which also decide its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Types {
    /// Exact, for an output of this type. 8-bit inputs are widened to it in shared memory.
    Float(Type),
    /// Exact, for an output of type `out`, with K and V left as `cache` until they are in registers.
    ByteCache { out: Type, cache: Type },
    /// Exact, for a 16-bit output, with K and V both of 8-bit types or both in block formats. They are
    /// widened in shared memory: K to f16, and V to this type.
    Widened(Type),
    /// Exact, for an output of this type, with K and V in any two block formats.
    Blocks(Type),
    /// An 8-bit precision: Q·K and P·V on copies in these types. The tensors may have any type.
    Quantized { qk: Type, pv: Type },
}

impl Types {
    /// Of Q, K and V in shared memory. A block format counts as bytes.
    pub const fn in_shared_memory(self) -> [Type; 3] {
        match self {
            Self::Float(float) => [float; 3],
            Self::ByteCache { out, cache } => [out, cache, cache],
            Self::Widened(value) => [Type::F16, Type::F16, value],
            Self::Blocks(out) => [out, Type::Int8, Type::Int8],
            Self::Quantized { qk, pv } => [qk, qk, pv],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// The largest head size of Q and K.
    pub key_dim: usize,
    /// The largest head size of V.
    pub value_dim: usize,
    /// The query rows of a block on sm90, and of a warp on sm80.
    pub rows: usize,
    /// The keys in one step of the mainloop.
    pub keys: usize,
    /// The tiles of K and V that the pipeline holds.
    pub stages: usize,
    /// What a multiprocessor takes for one step. 0 on sm80, whose families have one tile for each
    /// head size and so nothing to weigh.
    pub cycles: usize,
}

/// The query rows of one consumer warpgroup on sm90.
pub const WARPGROUP_ROWS: usize = 64;

// The build asserts each of these sizes against the kernel's own.
impl Tile {
    /// The consumer warpgroups, their producer, and those that widen.
    pub fn sm90_threads(&self, family: Sm90Family) -> usize {
        let consumers = self.rows / WARPGROUP_ROWS;
        let widening = match family {
            Sm90Family::Widening | Sm90Family::Blocks
                if consumers == 1 && self.value_dim <= 128 =>
            {
                2
            }
            Sm90Family::Widening | Sm90Family::Blocks => 1,
            _ => 0,
        };
        (consumers + 1 + widening) * 128
    }

    /// The most warps in a block of the `Sm80BlockDecode` template: as many as have registers.
    pub fn block_decode_warps(&self, types: Types) -> usize {
        if self.value_dim > 128 || types == Types::Blocks(Type::F32) { 8 } else { 12 }
    }

    /// What each of them keeps ahead of its pipeline: the metadata of a fragment's rows and of a
    /// tile's keys, an f32 and an f16 scale for each block, and a line for the stages' barriers.
    pub fn block_metadata_bytes(&self) -> usize {
        16 * 48 + self.keys * (2 * 16 + self.key_dim.next_power_of_two() / 32 * 6) + 128
    }

    /// Whether a row's output has more columns than an sm80 warp has registers for.
    pub fn is_wide(&self) -> bool {
        self.value_dim > 256
    }

    /// The sm80 warps among which a row's channels are sliced. Beside a whole output of 256 columns,
    /// the state of `Sm80Decode` would spill.
    pub fn sm80_slices(&self, template: Template) -> usize {
        let spills = matches!(template, Template::Sm80Decode) && self.value_dim > 128;
        if self.is_wide() || spills { 2 } else { 1 }
    }

    /// The shared memory of one row of Q, K and V on sm80, without its metadata.
    pub fn sm80_row_bytes(&self, types: Types) -> [usize; 3] {
        let [q, k, v] = types.in_shared_memory().map(Type::size);
        let swizzled = |bytes: usize| bytes.next_multiple_of(bytes.min(128));
        [self.key_dim * q, swizzled(self.key_dim * k), self.value_dim * v]
    }
}
