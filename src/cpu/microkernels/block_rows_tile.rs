//! How decode reads a cache in a block format: in tiles of one block of 32 keys.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use std::mem::MaybeUninit;

use super::cache_rows::{self, AHEAD, CacheRows};
use crate::dtype::BLOCK_VALUES;
use crate::simd::blocks::{BlockFormat, SCALE_BYTES, vectors_per_block};
use crate::simd::prefetch::{LINE, Level};
use crate::simd::{Vector, advance, keep_the_loop};

/// The keys of a step. A tile is square, so that Q·K and P·V are the same product.
pub const KEYS: usize = BLOCK_VALUES;
/// The words of four codes that each lane of a tile has.
pub const WORDS: usize = KEYS / 4;

/// An Intel core reads main memory a third faster from four pages at once than from one.
const STREAMS: usize = 4;
const PAGE_BYTES: usize = 4 << 10;

/// Up to [`KEYS`] rows of one head. All of `KEYS` are readable: the last one is repeated.
#[derive(Clone, Copy)]
pub struct Step {
    pub rows: CacheRows,
    pub blocks: usize,
    ahead: Lookahead,
}

/// What a step prefetches: as many bytes as it reads.
#[derive(Clone, Copy)]
enum Lookahead {
    /// A part of each of [`STREAMS`] runs of memory.
    Streams { start: *const u8, apart: usize },
    /// The rows of the next step, where they lie apart.
    Rows { base: *const u8, offsets: *const usize },
}

/// Calls `visit(head, first key, step)` for each step of each head, in address order.
///
/// # Safety
/// The offsets are as their field says.
#[inline(always)]
pub unsafe fn steps<V: Vector, F: BlockFormat>(
    cache: CacheRows,
    mut visit: impl FnMut(usize, usize, Step),
) {
    let CacheRows { heads, head_stride, count, .. } = cache;
    let blocks = cache.vectors / vectors_per_block::<V>();
    let (row_bytes, listed) = (blocks * F::BYTES, count.next_multiple_of(cache_rows::STEP) + AHEAD);
    // SAFETY: the caller's promise.
    let offsets = unsafe { std::slice::from_raw_parts(cache.offsets, listed) };
    let token_bytes = heads * row_bytes;
    let is_run = |keys: &[usize]| {
        keys[keys.len() - 1].wrapping_sub(keys[0]) == (keys.len() - 1) * token_bytes
    };
    // Where the rows are one run, those that are read next are taken to be one too.
    let dense = (heads == 1 || head_stride == row_bytes)
        && count.is_multiple_of(KEYS)
        && is_run(&offsets[..count])
        && is_run(&offsets[count..]);
    // The keys whose rows are prefetched together: enough for streams that are a page apart.
    let distance = if KEYS * token_bytes < STREAMS * PAGE_BYTES { count } else { KEYS };

    let (mut padded, mut run, mut done) = ([0; KEYS], cache.base, 0);
    for first in (0..count).step_by(KEYS) {
        let mut rows = CacheRows {
            offsets: offsets[first..].as_ptr(),
            count: KEYS.min(count - first),
            ..cache
        };
        if rows.count < KEYS {
            padded.fill(offsets[count - 1]);
            padded[..rows.count].copy_from_slice(&offsets[first..count]);
            rows.offsets = padded.as_ptr();
        }
        if dense && (first == 0 || distance == KEYS) {
            (run, done) = (cache.base.wrapping_add(offsets[first + distance]), 0);
        }
        let later = offsets[(first + KEYS).min(listed - KEYS)..].as_ptr();
        for head in 0..heads {
            let ahead = match dense {
                true => Lookahead::Streams {
                    start: run.wrapping_add(done),
                    apart: distance / STREAMS * token_bytes,
                },
                false => Lookahead::Rows { base: rows.base, offsets: later },
            };
            visit(head, first, Step { rows, blocks, ahead });
            rows.base = rows.base.wrapping_add(head_stride);
            done += KEYS / STREAMS * row_bytes;
        }
    }
}

impl Step {
    /// Prefetches a quarter of a tile's worth. A product spreads the four over its time, as a burst
    /// would fill the core's miss buffers and stall it.
    #[inline(always)]
    pub fn prefetch<F: BlockFormat>(self, block: usize, quarter: usize) {
        let (keys, last) = (KEYS / STREAMS, self.blocks * F::BYTES - 1);
        match self.ahead {
            Lookahead::Streams { start, apart } => Level::L1.lines(
                start.wrapping_add(quarter * apart + block * keys * F::BYTES),
                keys * F::BYTES,
            ),
            // Line `block` of each row, if it has one: a block is shorter than a line.
            Lookahead::Rows { base, offsets } if block * LINE < last + LINE => {
                let base = base.wrapping_add(last.min(block * LINE));
                for key in quarter * keys..(quarter + 1) * keys {
                    // SAFETY: `steps` took `KEYS` offsets from within the list.
                    Level::L1.lines(base.wrapping_add(unsafe { *offsets.add(key) }), 1);
                }
            }
            Lookahead::Rows { .. } => {}
        }
    }

    /// # Safety
    /// The step is readable, and has such a key and block.
    #[inline(always)]
    pub unsafe fn block<F: BlockFormat>(self, key: usize, block: usize) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe { self.rows.base.add(block * F::BYTES).add(*self.rows.offsets.add(key)) }
    }
}

/// The scale of one block of each of a step's keys.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Scales([MaybeUninit<u16>; KEYS]);

impl Scales {
    pub const UNSET: Self = Self([MaybeUninit::uninit(); KEYS]);

    /// Zeros past the last key, whose own scale may be infinite.
    ///
    /// # Safety
    /// The step is readable, and has such a block.
    #[inline(always)]
    pub unsafe fn load<F: BlockFormat>(&mut self, step: Step, block: usize) {
        for key in 0..KEYS {
            // SAFETY: the caller's promise.
            unsafe { self.take::<F>(step, key, block) };
        }
        if step.rows.count < KEYS {
            self.0[step.rows.count..].fill(MaybeUninit::new(0));
        }
    }

    /// Copies a key's scale, and returns the address of the codes that follow it.
    #[inline(always)]
    unsafe fn take<F: BlockFormat>(&mut self, step: Step, key: usize, block: usize) -> *const u8 {
        // SAFETY: the promise of the loads. Volatile keeps this a store. The compiler would insert
        // each scale into a vector, on the port that the transposes need.
        unsafe {
            let block = step.block::<F>(key, block);
            let scale = block.cast::<u16>().read_unaligned();
            self.0.as_mut_ptr().cast::<u16>().add(key).write_volatile(scale);
            block.add(SCALE_BYTES)
        }
    }

    /// # Safety
    /// The scales of the keys from `nth * V::LANES` on have been set.
    #[inline(always)]
    pub unsafe fn vector<V: Vector>(&self, nth: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load_f16(self.0.as_ptr().add(nth * V::LANES).cast()) }
    }
}

/// One block of a step's keys, with a byte for each code, in columns of [`WORDS`] vectors. The sum
/// of a product runs down a lane, so none goes across lanes.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Tile {
    words: [MaybeUninit<u32>; KEYS * WORDS],
    pub scales: Scales,
}

impl Tile {
    pub const UNSET: Self =
        Self { words: [MaybeUninit::uninit(); KEYS * WORDS], scales: Scales::UNSET };

    /// # Safety
    /// The tile has been loaded, and has such a column and word.
    #[inline(always)]
    pub unsafe fn get<V: Vector>(&self, column: usize, word: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { *self.words.as_ptr().cast::<V>().add(column * WORDS + word) }
    }

    #[inline(always)]
    unsafe fn set<V: Vector>(&mut self, column: usize, word: usize, codes: V) {
        // SAFETY: the promise of the loads.
        unsafe { *self.words.as_mut_ptr().cast::<V>().add(column * WORDS + word) = codes }
    }

    /// Gives each lane a key, and each word four of its channels. It prefetches quarters 0 and 1.
    ///
    /// # Safety
    /// The step is readable, and has such a block.
    #[inline(always)]
    pub unsafe fn load_keys<V: Vector, F: BlockFormat>(
        &mut self,
        step: Step,
        block: usize,
        unsigned: bool,
    ) {
        let columns = KEYS / V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            for column in 0..columns {
                if column % (columns / 2) == 0 {
                    step.prefetch::<F>(block, column / (columns / 2));
                }
                let mut stored = [[V::zero(); 4]; 2];
                for i in 0..4 {
                    let mut codes = [std::ptr::null(); 4];
                    for quad in 0..V::LANES / 4 {
                        let key = column * V::LANES + 4 * quad + i;
                        codes[quad] = self.scales.take::<F>(step, key, block);
                    }
                    match F::QUADS {
                        1 => stored[0][i] = V::load_quads(codes),
                        _ => [stored[0][i], stored[1][i]] = V::load_two_quads(codes),
                    }
                }
                for half in 0..2 {
                    // A quad holds one half of a block's values, or both.
                    let words = V::transpose_quads(stored[half % F::QUADS]);
                    for word in 0..4 {
                        self.set(column, 4 * half + word, F::codes(words[word], half, unsigned));
                    }
                }
                // Otherwise each key gets a running pointer, and there are too few registers.
                keep_the_loop();
            }
        }
    }

    /// Gives each lane a channel, and each word four of its keys. It prefetches quarters 0 and 1.
    ///
    /// # Safety
    /// The step is readable, and has such a block.
    #[inline(always)]
    pub unsafe fn load_values<V: Vector, F: BlockFormat>(
        &mut self,
        step: Step,
        block: usize,
        unsigned: bool,
    ) {
        let stored_columns = 16 * F::QUADS / V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            for quarter in 0..2 {
                step.prefetch::<F>(block, quarter);
                for i in 0..WORDS / 2 {
                    let (word, mut codes) = (quarter * WORDS / 2 + i, [std::ptr::null(); 4]);
                    for key in 0..4 {
                        codes[key] = self.scales.take::<F>(step, 4 * word + key, block);
                    }
                    for first in (0..stored_columns).step_by(2) {
                        let codes = advance(codes, first * V::LANES);
                        let stored = match stored_columns {
                            1 => [V::load_byte_columns(codes); 2],
                            _ => V::load_two_byte_columns(codes),
                        };
                        for nth in 0..stored_columns.min(2) {
                            // A byte holds a value of one half of the block, or of both.
                            for half in 0..2 / F::QUADS {
                                let column = half * stored_columns + first + nth;
                                self.set(column, word, F::codes(stored[nth], half, unsigned));
                            }
                        }
                    }
                }
                keep_the_loop();
            }
        }
    }
}
