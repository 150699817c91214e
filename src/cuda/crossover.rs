//! Between a decode step and a long prefill either kind of kernel can serve. These say which is
//! quicker.

use super::declaration::Template;
use super::params::{F32, Params};
use super::runtime::device::Device;
use super::runtime::scratch::Needs;
use super::selection::Demand;
use super::sm80::{Decode, MAX_DECODE_ROWS};
use crate::error::Result;

/// Up to this many rows for a KV head fit one tile of the decode kernels.
const FEW_ROWS: i32 = 16;
/// The decode kernels finish this many keys in all before the Hopper kernels have got going.
const FEW_KEYS: usize = 1 << 16;
/// They split a sequence of up to this many keys within a cluster, which combines at once.
const CLUSTER_KEYS: usize = 2048;
/// The base decode kernel takes up to this many rows on pages or an 8-bit cache, where the Hopper
/// kernels start later.
const MOST_QUICK_ROWS: usize = 256;
/// A dense prefill kernel has finished fewer keys before a split could pay.
const LEAST_SPLIT_KEYS: usize = 512;
/// The portable prefill kernels spread more keys than this over more blocks than decode would.
const MOST_SMALL_KEYS: usize = 4096;
/// With more rows for a KV head, a call is no step but a prefill.
const MOST_STEP_ROWS: usize = 1024;
/// A short-sequence kernel's most rows or keys, times its head size. Beyond that, the kernels that
/// share K and V through shared memory are faster.
const MOST_SHORT_ELEMENTS: usize = 160 * 32;
/// With fewer, its products are mostly padding, and decode's are no worse.
const LEAST_SHORT_ROWS: usize = 9;

/// The most queries that fit one tile of the decode kernels.
pub fn few_queries(params: &Params) -> i32 {
    FEW_ROWS / params.group
}

/// How many of the cache's keys take the room of a 16-bit one.
fn density(params: &Params) -> usize {
    if params.k_scale.is_present() { 2 } else { 1 }
}

/// Whether decode would be over in a few microseconds. Each tile of rows reads the keys again,
/// and takes a third longer over them than a lone tile.
fn is_quick(params: &Params, keys: usize) -> bool {
    let reads = match params.most_rows().div_ceil(FEW_ROWS as usize) {
        1 => params.all_heads(),
        tiles => params.all_heads() * tiles * 4 / 3,
    };
    let keys = keys.div_ceil(density(params));
    keys <= CLUSTER_KEYS && keys.saturating_mul(reads) <= FEW_KEYS
}

/// On pages or an 8-bit cache the other kernels start later.
fn is_plain(params: &Params) -> bool {
    params.page_size == 0 && density(params) == 1
}

/// Whether the Hopper decode kernels can be the quickest. They pad smaller heads to 128. On a plain
/// cache, the portable decode kernels are as quick with half a tile of rows, if their base kernels
/// take the call or it is many tiny ones. So are the base prefill kernels with a few tiles of keys.
/// A window's edge costs the Hopper decode kernels a microsecond more than it does those.
pub fn suits_hopper_decode(params: &Params) -> bool {
    let (rows, is_unpadded) =
        (params.most_rows(), params.key_dim == 128 && params.value_dim == 128);
    let (keys, has_window) = (params.most_keys(), params.window_keys() < params.keys as usize);
    // A few tiles of rows leave the chip idle, unless a cluster shares out their keys.
    let is_spread = rows * params.all_heads() <= 512 && keys > 128;
    let has_few_keys = keys <= if has_window { 384 } else { 256 } && !is_spread;
    let has_rival = match rows {
        ..=8 => is_unpadded || (keys <= 64 && params.all_heads() > 256),
        9..=16 => is_unpadded && has_window && keys <= 1024 + rows,
        17..=32 => is_unpadded && has_few_keys,
        _ => has_few_keys,
    };
    params.key_dim.min(params.value_dim) > 64
        && (1..=MOST_STEP_ROWS).contains(&rows)
        && !(is_plain(params) && has_rival)
}

/// What the Hopper prefill kernels take on an H200, where they are rivals of the decode kernels.
/// They start later, but read K and V once for 128 rows, and overlap their work tiles.
pub fn hopper_prefill_microseconds(params: &Params, device: &Device) -> f32 {
    let rows = params.most_rows();
    let share = match rows {
        ..=48 => return f32::INFINITY,
        49..=64 => 0.7,
        _ => 1.0,
    };
    let waves = params.all_heads() as f32 * rows.div_ceil(128) as f32 / device.sm_count as f32;
    let steps = params.most_keys().div_ceil(128) as f32;
    let step = if density(params) == 1 { 1.67 } else { 1.98 };
    let computing = share * (waves * steps * step + (waves - 1.0).max(0.0) * 2.55);
    // Work tiles that nearly fill the chip once are not split.
    let start = if (0.7..=1.0).contains(&waves) { 7.0 } else { 10.0 };
    let reading = params.cache_bytes() / 4.8e6;
    let split = start + computing.max(reading);
    if !is_plain(params) {
        return split;
    }
    // A step is shorter where tiles of 64 rows can all run at once.
    let whole = waves.ceil() * steps * if waves <= 0.5 { 1.0 } else { 1.3 };
    (split - 2.0).min(3.3 + whole.max(reading))
}

/// The Hopper kernels split keys themselves, so they leave decode at most one tile of rows.
pub fn suits_hopper(params: &Params, keys: usize, device: &Device) -> bool {
    params.queries > few_queries(params) || hopper_combines_sooner(params, keys, device)
}

/// Outside a cluster one block of decode combines all of a sequence's splits, four rows at a time,
/// where the Hopper kernels' combine has the whole chip. Decode reads a few percent faster.
fn hopper_combines_sooner(params: &Params, keys: usize, device: &Device) -> bool {
    let (rows, heads) = (params.most_rows(), params.all_heads());
    // Their tiles of 64 rows keep up with memory on such keys, and on no others.
    let keeps_up = params.k.block_bytes().is_none()
        && params.key_dim <= 128
        && params.key_dim as usize * params.k.element_size() >= 128
        && params.softcap == 0.0
        && !params.mask.is_present()
        && !params.has_key_lists()
        && !params.q_offsets.is_present();
    // An even batch combines in clusters, or has few splits unless its heads are few.
    let has_many_parts = match params.key_dim {
        ..=64 => rows > 8 && heads <= 2,
        _ => rows * (device.sm_count / heads) >= 256,
    };
    let combines_slowly = params.is_uneven() || has_many_parts;
    let most_keys = 256 * rows.pow(3) / density(params).pow(2);
    let is_short = keys.saturating_mul(heads) <= most_keys && heads <= 8 * device.sm_count;
    keeps_up && rows > 4 && combines_slowly && is_short && !is_quick(params, keys)
}

/// Whether the base decode kernel takes a few tiles of rows on a short cache. It
/// does so only while its quicker start makes up for each tile reading the keys again.
pub fn suits_base_decode(demand: &Demand, keys: usize) -> Result<bool> {
    let Demand { params, device, .. } = *demand;
    let is_plain = is_plain(params);
    let starts_slowly = device.has_sm90_kernels && !is_plain;
    let rows =
        FEW_ROWS as usize + 1..=if starts_slowly { MOST_QUICK_ROWS } else { MAX_DECODE_ROWS };
    let tiles = params.all_heads().saturating_mul(params.most_rows().div_ceil(FEW_ROWS as usize));
    let is_small = match device.has_sm90_kernels {
        // Two of its blocks share a multiprocessor, and each further wave starts afresh.
        true => is_quick(params, keys) && tiles <= 2 * device.sm_count,
        false => keys <= MOST_SMALL_KEYS,
    };
    let splits = keys >= LEAST_SPLIT_KEYS || !is_plain;
    if !rows.contains(&params.most_rows()) || !is_small || !splits {
        return Ok(false);
    }
    demand.try_cheapest(|variant| {
        let is_base = matches!(variant.family.template, Template::Sm80BaseDecode { .. });
        let needs = &mut Needs::default();
        Ok(is_base && Decode::plan(variant, params, keys, false, device, needs)?.is_some())
    })
}

/// Whether two tiles of decode beat the Hopper kernel for small heads on an 8-bit cache, whose one
/// tile has 128 rows. That kernel combines a few long sequences sooner.
pub fn leaves_widening_idle(params: &Params, keys: usize, device: &Device) -> bool {
    device.has_sm90_kernels
        && density(params) == 2
        && params.key_dim <= 64
        && (FEW_ROWS as usize + 1..=2 * FEW_ROWS as usize).contains(&params.most_rows())
        && (keys <= CLUSTER_KEYS || params.all_heads() >= 24)
}

/// Whether a short-sequence kernel for heads of this size is the quickest. Its warps wait for each
/// load in turn, so on a Hopper chip that they leave partly idle, other kernels finish sooner. Those
/// start later with a mask, by about the time of a few keys.
pub fn suits_short(params: &Params, head_size: usize, device: &Device) -> bool {
    let (most, keys) = (MOST_SHORT_ELEMENTS / head_size, params.most_keys());
    // Of an average sequence.
    let rows = params.queries as usize * params.group as usize * params.query_batches()
        / params.batch as usize;
    let tiles = params.all_heads().saturating_mul(params.most_rows().div_ceil(64));
    let few_keys = if rows > FEW_ROWS as usize { 64 } else { 32 };
    let is_quickest = match params.mask.is_present() {
        true => tiles >= 2 * device.sm_count || keys <= few_keys,
        false => tiles >= device.sm_count,
    };
    (LEAST_SHORT_ROWS..=most).contains(&rows)
        && keys <= most
        && (is_quickest || !device.has_sm90_kernels)
}

/// Split-KV decode fills the chip whatever the shape, but a prefill kernel does more in a cycle.
/// Times are in the units that a multiprocessor takes for 16 rows and one key in decode.
pub fn split_kv_pays(params: &Params, keys: usize, device: &Device) -> bool {
    // A prefill tile's time for each key, and what a split call takes longer to start and combine.
    let (tile_time, combine_time) = match params.out.dtype {
        F32 if params.k.dtype == F32 => (2.5, 0.0),
        F32 => (6.0, 600.0),
        dtype if device.has_sm90_kernels && params.k.dtype == dtype => (1.2, 1000.0),
        _ => (3.0, 1000.0),
    };
    let (rows, heads) = (params.most_rows(), params.all_heads());
    let decode = (heads * rows.div_ceil(16)) as f32 / device.sm_count as f32;
    let prefill = (heads * rows.div_ceil(128)).div_ceil(device.sm_count) as f32 * tile_time;
    rows <= 16 || decode * keys as f32 + combine_time < prefill * keys as f32
}
