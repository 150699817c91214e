//! Between a decode step and a long prefill either kind of kernel can serve. These say which is
//! quicker.

use std::ops::RangeInclusive;

use super::declaration::Template;
use super::params::{F32, Params};
use super::runtime::device::Device;
use super::runtime::scratch::Needs;
use super::selection::Demand;
use super::sm80::{Decode, MAX_DECODE_ROWS};
use crate::error::Result;

/// Up to this many rows for a KV head fit one tile of the decode kernels.
const FEW_ROWS: i32 = 16;
/// On up to this many keys in all, their quicker start makes up for a second tile.
const FEW_KEYS: usize = 1 << 14;
/// A prefill kernel has finished fewer keys before a split could pay, and splits more over more blocks.
const SHORT_CACHE: RangeInclusive<usize> = 512..=4096;

/// The most queries that fit one tile of the decode kernels.
pub fn few_queries(params: &Params) -> i32 {
    FEW_ROWS / params.group
}

fn is_even(params: &Params) -> bool {
    params.batch == 1 || !params.is_ragged()
}

/// The Hopper kernels split keys themselves, so they leave decode only one tile of rows, and
/// sometimes two.
pub fn suits_hopper(params: &Params, keys: usize) -> bool {
    let all_keys = keys.saturating_mul(params.batch as usize * params.kv_heads as usize);
    // An even batch on a 16-bit cache is bound by memory on either kernel, and decode combines sooner.
    let is_plain = params.batch > 1 && params.k.element_size() == 2 && !params.mask.is_present();
    let suits_two_tiles = params.most_rows() <= 2 * FEW_ROWS as usize
        && is_even(params)
        && (all_keys <= FEW_KEYS || is_plain)
        && !params.has_key_lists();
    params.queries > few_queries(params) && !suits_two_tiles
}

/// Whether the base decode kernel takes a few tiles of rows on a short cache. It
/// does so only while its quicker start makes up for each tile reading the keys again.
pub fn suits_base_decode(demand: &Demand, keys: usize) -> Result<bool> {
    let Demand { params, device, .. } = *demand;
    let rows = FEW_ROWS as usize + 1..=MAX_DECODE_ROWS;
    if !is_even(params) || !rows.contains(&params.most_rows()) || !SHORT_CACHE.contains(&keys) {
        return Ok(false);
    }
    demand.try_cheapest(|variant| {
        let is_base = matches!(variant.family.template, Template::Sm80BaseDecode { .. });
        let needs = &mut Needs::default();
        Ok(is_base && Decode::plan(variant, params, keys, false, device, needs)?.is_some())
    })
}

/// Split-KV decode fills the chip whatever the shape, but a prefill kernel does more in a cycle.
/// Times are in the units that a multiprocessor takes for 16 rows and one key in decode.
pub fn split_kv_pays(params: &Params, keys: usize, device: &Device) -> bool {
    // A prefill tile's time for each key, and what a split call takes longer to start and combine.
    let (tile_time, combine_time) = match params.out.dtype {
        F32 if params.k.dtype == F32 => (3.0, 600.0),
        F32 => (6.0, 600.0),
        dtype if device.has_sm90_kernels && params.k.dtype == dtype => (1.2, 1000.0),
        _ => (3.0, 1000.0),
    };
    let (rows, heads) = (params.most_rows(), params.batch as usize * params.kv_heads as usize);
    let decode = (heads * rows.div_ceil(16)) as f32 / device.sm_count as f32;
    let prefill = (heads * rows.div_ceil(128)).div_ceil(device.sm_count) as f32 * tile_time;
    rows <= 16 || decode * keys as f32 + combine_time < prefill * keys as f32
}
