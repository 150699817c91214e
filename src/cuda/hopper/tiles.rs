//! The kernels' tile shapes, and the cost model that chooses among them.

use std::ffi::CStr;

use crate::cuda::driver::Device;
use crate::cuda::launch::{Kernel, Module};
use crate::cuda::params::{F16, Params};
use crate::request::Precision;

/// What starting and finishing a work adds to its steps.
const WORK_CYCLES: usize = 1000;
/// More heads in a block would gain nothing, and leave too few tokens for each.
const MAX_PACK: usize = 16;

pub struct Tile {
    /// For an output in f16, and in any other type.
    kernels: [Kernel; 2],
    key_dim: i32,
    value_dim: i32,
    pub rows: usize,
    pub keys: usize,
    /// What a multiprocessor takes for `rows` by `keys`.
    step_cycles: usize,
}

impl Tile {
    fn holds(&self, params: &Params) -> bool {
        params.key_dim <= self.key_dim && params.value_dim <= self.value_dim
    }
}

const fn kernel(module: Module, name: &'static str) -> Kernel {
    let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a name ends in 0") };
    Kernel { module, name }
}

macro_rules! tiles {
    ($family:literal, $f16:ident, $bf16:ident:
     $(($d:literal, $v:literal, $rows:literal x $keys:literal, $cycles:literal)),+ $(,)?) => {
        &[$(Tile {
            kernels: [
                kernel(Module::$f16, tiles!(@name $family, "f16", $d, $v, $rows, $keys)),
                kernel(Module::$bf16, tiles!(@name $family, "bf16", $d, $v, $rows, $keys)),
            ],
            key_dim: $d,
            value_dim: $v,
            rows: $rows,
            keys: $keys,
            step_cycles: $cycles,
        }),+]
    };
    (@name $family:literal, $t:literal, $d:literal, $v:literal, $rows:literal, $keys:literal) => {
        concat!("hopper_", $family, "_", $t, "_d", $d, "_v", $v, "_", $rows, "x", $keys, "\0")
    };
}

pub const PLAIN: &[Tile] = tiles!("plain", Sm90PlainF16, Sm90PlainBf16:
    (64, 64, 64 x 128, 1500),
    (64, 64, 128 x 128, 1890),
    (64, 64, 192 x 128, 2420),
    (96, 96, 128 x 128, 2100),
    (128, 128, 64 x 128, 1800),
    (128, 128, 128 x 128, 2300),
    (192, 128, 128 x 128, 2700),
    (256, 256, 64 x 64, 1600),
    (256, 256, 128 x 64, 2070),
);

pub const SCORED: &[Tile] = tiles!("scored", Sm90ScoredF16, Sm90ScoredBf16:
    (64, 64, 64 x 128, 1650),
    (64, 64, 128 x 128, 2100),
    (64, 64, 192 x 128, 2700),
    (128, 128, 64 x 128, 1950),
    (128, 128, 128 x 128, 2500),
    (256, 256, 64 x 64, 1700),
    (256, 256, 128 x 64, 2200),
);

pub const LISTED: &[Tile] = tiles!("listed", Sm90ListedF16, Sm90ListedBf16:
    (64, 64, 128 x 128, 2100),
    (128, 128, 128 x 128, 2500),
    (256, 256, 128 x 64, 2200),
);

pub const GENERAL: &[Tile] = tiles!("general", Sm90GeneralF16, Sm90GeneralBf16:
    (64, 64, 128 x 128, 2300),
    (128, 128, 128 x 128, 2700),
    (192, 128, 128 x 96, 2400),
    (256, 256, 128 x 64, 2300),
);

/// `None` for [`Precision::Exact`].
pub fn eight_bit(precision: Precision) -> Option<&'static [Tile]> {
    const fn tile(name: &'static CStr) -> Tile {
        let kernels = [Kernel { module: Module::Sm90EightBit, name }; 2];
        let size = super::BYTE_TILE;
        Tile {
            kernels,
            key_dim: size,
            value_dim: size,
            rows: 192,
            keys: size as usize,
            step_cycles: 2600,
        }
    }
    match precision {
        Precision::Exact => None,
        Precision::Int8 => Some(const { &[tile(c"hopper_int8")] }),
        Precision::Int8Fp8 => Some(const { &[tile(c"hopper_int8_fp8")] }),
        Precision::Fp8 => Some(const { &[tile(c"hopper_fp8")] }),
    }
}

/// A tile, and how many query heads of a group share its rows.
#[derive(Clone, Copy)]
pub struct Choice {
    pub tile: &'static Tile,
    pub pack: usize,
    /// The works for each query block.
    pub units: usize,
}

impl Choice {
    /// The quickest of `tiles` that holds the heads. For batch-invariant results it is the quickest
    /// on an endless problem, which depends on no length. The heads in a block divide `packable`.
    pub fn new(
        tiles: &'static [Tile],
        params: &Params,
        packable: usize,
        device: &Device,
        invariant: bool,
    ) -> Option<Self> {
        let heads = params.query_batches() * params.kv_heads as usize * params.group as usize;
        let load = Load::new(params, device);
        // They are in order of width, and one that is half padding is never the quickest.
        let tiles = &tiles[tiles.iter().position(|tile| tile.holds(params))?..];
        let tiles = &tiles[..tiles.partition_point(|tile| tile.value_dim < 2 * tiles[0].value_dim)];
        let mut best: Option<(usize, Self)> = None;
        for pack in (1..=packable.min(MAX_PACK)).rev().filter(|&pack| packable.is_multiple_of(pack))
        {
            let units = heads / pack;
            for tile in tiles {
                let choice = Self { tile, pack, units };
                let cycles = if invariant {
                    (tile.step_cycles << 20) / (tile.rows * tile.keys)
                } else {
                    load.cycles(&choice)
                };
                if best.is_none_or(|(least, _)| cycles < least) {
                    best = Some((cycles, choice));
                }
            }
        }
        best.map(|(_, choice)| choice)
    }

    pub fn kernel(&self, params: &Params) -> Kernel {
        self.tile.kernels[usize::from(params.out.dtype != F16)]
    }

    pub fn block_tokens(&self) -> usize {
        self.tile.rows / self.pack
    }
}

/// What the cost of a call depends on, whatever the tile.
struct Load<'a> {
    params: &'a Params,
    sm_count: usize,
    keys: usize,
    /// Of an average sequence.
    queries: usize,
}

impl<'a> Load<'a> {
    fn new(params: &'a Params, device: &Device) -> Self {
        let queries = params.queries as usize * params.query_batches() / params.batch as usize;
        Self { params, sm_count: device.sm_count, keys: params.most_keys(), queries }
    }

    /// The call takes as long as its longest work, or as its rounds of average ones.
    fn cycles(&self, choice: &Choice) -> usize {
        let (params, tile, tokens) = (self.params, choice.tile, choice.block_tokens());
        let window = params.left.saturating_add(params.right).saturating_add(tokens as i64);
        let longest = self.keys.min(window as usize);
        let triangle = params.has_right != 0 && longest == self.keys;
        let shortest =
            if triangle { longest.saturating_sub(self.queries) + tokens } else { longest };

        let work = |keys: usize| keys.div_ceil(tile.keys) * tile.step_cycles + WORK_CYCLES;
        let average = (work(longest) + work(shortest.min(longest))) / 2;
        let works = choice.units.saturating_mul(params.tiles(1, tokens));
        work(longest).max(works.div_ceil(self.sm_count).saturating_mul(average))
    }
}
