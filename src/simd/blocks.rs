//! ggml's block formats: an f16 scale, and then the codes of 32 values.

use half::f16;

use super::rows::largest_magnitude;
use super::{MAX_LANES, Vector, keep_the_loop, vectorized};
use crate::dtype::{BLOCK_VALUES, DType};

/// The bytes of a block's scale.
pub const SCALE_BYTES: usize = 2;

/// All that the kernels know of a block format.
pub trait BlockFormat {
    const DTYPE: DType;
    const BYTES: usize = Self::DTYPE.block_bytes().unwrap();
    /// The runs of 16 bytes that the codes fill.
    const QUADS: usize = (Self::BYTES - SCALE_BYTES) / 16;
    /// Unsigned [`Self::codes`] are 0 to 15.
    const NIBBLES: bool = Self::QUADS == 1;
    /// An unsigned code stands for `(code - BIAS) * scale`.
    const BIAS: u8;
    /// A signed code stands for `code * UNIT * scale`.
    const UNIT: f32;

    /// A vector of a block's values, from value `nth * V::LANES` on.
    ///
    /// # Safety
    /// The block is readable, and `nth` is below [`vectors_per_block`].
    unsafe fn decode<V: Vector>(block: *const u8, nth: usize, scale: V) -> V;

    /// Turns stored words into a byte, `unsigned` or signed, for each of the values that they hold
    /// in one half of the block.
    fn codes<V: Vector>(words: V, half: usize, unsigned: bool) -> V;

    /// Writes a block's codes, and returns its scale. The bytes are those of ggml's reference
    /// encoder.
    fn encode(values: &[f32; BLOCK_VALUES], codes: &mut [u8]) -> f32;
}

/// `value = code * scale`, with an int8 for each code.
pub struct Q8;

impl BlockFormat for Q8 {
    const DTYPE: DType = DType::Q8_0;
    const BIAS: u8 = 128;
    const UNIT: f32 = 1.0;

    #[inline(always)]
    unsafe fn decode<V: Vector>(block: *const u8, nth: usize, scale: V) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load_i8(block.add(SCALE_BYTES + nth * V::LANES)) * scale }
    }

    #[inline(always)]
    fn codes<V: Vector>(words: V, _: usize, unsigned: bool) -> V {
        if unsigned { words.map_bits(|word| word ^ 0x8080_8080) } else { words }
    }

    #[inline(always)]
    fn encode(values: &[f32; BLOCK_VALUES], codes: &mut [u8]) -> f32 {
        let scale = largest_magnitude(values) / 127.0;
        let inverse = inverse(scale);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = truncate((value * inverse).round(), -128.0, 127.0);
        }
        scale
    }
}

/// `value = (code - 8) * scale`. Byte `j` has the codes of values `j` and, in its high half,
/// `j + 16`.
pub struct Q4;

impl BlockFormat for Q4 {
    const DTYPE: DType = DType::Q4_0;
    const BIAS: u8 = 8;
    const UNIT: f32 = 1.0 / 16.0;

    #[inline(always)]
    unsafe fn decode<V: Vector>(block: *const u8, nth: usize, scale: V) -> V {
        let (half, first) = (nth * V::LANES / 16, nth * V::LANES % 16);
        // SAFETY: the caller's promise.
        unsafe { V::load_nibbles(block.add(SCALE_BYTES + first), 4 * half as u32, scale) }
    }

    #[inline(always)]
    fn codes<V: Vector>(words: V, half: usize, unsigned: bool) -> V {
        match unsigned {
            true => words.map_bits(|word| word >> (4 * half) & 0x0f0f_0f0f),
            false => words.map_bits(|word| word << (4 - 4 * half) & 0xf0f0_f0f0 ^ 0x8080_8080),
        }
    }

    #[inline(always)]
    fn encode(values: &[f32; BLOCK_VALUES], codes: &mut [u8]) -> f32 {
        let largest = largest_magnitude(values);
        let mut is_largest = 0u32;
        for (j, value) in values.iter().enumerate() {
            is_largest |= u32::from(largest > 0.0 && value.abs() == largest) << j;
        }
        let scale = values.get(is_largest.trailing_zeros() as usize).unwrap_or(&largest) / -8.0;
        let inverse = inverse(scale);
        let code = |value: f32| truncate(value * inverse + 8.5, 0.0, 15.0);
        for (j, byte) in codes.iter_mut().enumerate() {
            *byte = code(values[j]) | code(values[j + 16]) << 4;
        }
        scale
    }
}

/// Evaluates `$body` with `$format` as the block format that `$dtype` names.
macro_rules! with_block_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        $crate::simd::stored::with_stored!($dtype, $format, $body;
            Q8_0 $crate::simd::blocks::Q8, Q4_0 $crate::simd::blocks::Q4)
    };
}
pub(crate) use with_block_format;

pub const fn vectors_per_block<V: Vector>() -> usize {
    BLOCK_VALUES / V::LANES
}

/// A block's scale, in every lane.
///
/// # Safety
/// The block is readable.
#[inline(always)]
pub unsafe fn scale_of<V: Vector>(block: *const u8) -> V {
    // SAFETY: the caller's promise, and the array is as long as any vector.
    unsafe { V::load_f16([block.cast::<u16>().read_unaligned(); MAX_LANES].as_ptr().cast()) }
}

/// Decodes a row of blocks, times `factor`, into the start of `to`.
#[inline(always)]
pub fn decode_row<V: Vector, F: BlockFormat>(row: &[u8], factor: f32, to: &mut [V]) {
    for (block, to) in row.chunks_exact(F::BYTES).zip(to.chunks_exact_mut(vectors_per_block::<V>()))
    {
        // SAFETY: each chunk is one block's worth.
        unsafe {
            let scale = scale_of::<V>(block.as_ptr()) * V::splat(factor);
            for (nth, vector) in to.iter_mut().enumerate() {
                *vector = F::decode(block.as_ptr(), nth, scale);
            }
            keep_the_loop();
        }
    }
}

/// [`decode_row`], for a format that is known only at run time.
#[inline(never)]
pub fn widen<V: Vector>(format: DType, row: &[u8], factor: f32, to: &mut [V]) {
    with_block_format!(format, F => vectorized!(V, { decode_row::<V, F>(row, factor, to) }))
}

/// Fills a row of blocks from the start of `values`.
#[inline(always)]
pub fn encode_row<F: BlockFormat>(values: &[f32], row: &mut [u8]) {
    for (block, values) in row.chunks_exact_mut(F::BYTES).zip(values.as_chunks().0) {
        let (scale, codes) = block.split_at_mut(SCALE_BYTES);
        scale.copy_from_slice(&f16::from_f32(F::encode(values, codes)).to_le_bytes());
    }
}

/// The low byte of a saturating cast, in which NaN gives 0. Unlike `as`, it vectorises.
#[inline(always)]
fn truncate(value: f32, low: f32, high: f32) -> u8 {
    let bounded = if value.is_nan() { 0.0 } else { value.clamp(low, high) };
    // SAFETY: the bounds are those of a byte.
    unsafe { bounded.to_int_unchecked::<i32>() as u8 }
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}
