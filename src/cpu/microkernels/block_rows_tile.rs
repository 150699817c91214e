//! How decode reads a cache in a block format: in tiles of one block of 32 keys.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use std::mem::MaybeUninit;

use super::cache_rows::{self, AHEAD, CacheRows};
use crate::dtype::BLOCK_VALUES;
use crate::simd::blocks::{BlockFormat, SCALE_BYTES, vectors_per_block};
use crate::simd::prefetch::{LINE, Level};
use crate::simd::{Vector, advance, in_a_register, keep_the_loop};

/// The keys of a step. A tile is square, so that Q·K and P·V are the same product.
pub const KEYS: usize = BLOCK_VALUES;
/// The words of four codes that each lane of a tile has.
pub const WORDS: usize = KEYS / 4;

/// The keys whose share of a tile one call prefetches.
pub const QUARTER: usize = KEYS / 4;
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
    /// `tiles` have had their pieces before this step's.
    Streams { streams: *const Streams, tiles: usize },
    /// The offsets of the next step's rows, where they lie apart.
    Rows(*const usize),
}

/// Runs of memory that are prefetched side by side: an Intel core reads four pages a third faster
/// than one. Even tiles take a piece of each of the first four, and odd tiles of the others.
#[derive(Clone, Copy)]
struct Streams {
    starts: [[*const u8; 4]; 2],
    /// From one piece of a run to the next.
    advance: usize,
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
    let CacheRows { base, heads, head_stride, count, .. } = cache;
    let blocks = cache.vectors / vectors_per_block::<V>();
    let (row_bytes, listed) = (blocks * F::BYTES, count.next_multiple_of(cache_rows::STEP) + AHEAD);
    // SAFETY: the caller's promise.
    let offsets = unsafe { std::slice::from_raw_parts(cache.offsets, listed) };
    let (token_bytes, piece) = (heads * row_bytes, QUARTER * F::BYTES);
    // A wrong guess only wastes some prefetches.
    let is_run = |keys: &[usize]| {
        (heads == 1 || head_stride == row_bytes)
            && keys[keys.len() - 1].wrapping_sub(keys[0]) == (keys.len() - 1) * token_bytes
    };
    // A step of small tokens spans too few pages, so a dense cache is prefetched from further off.
    // K and V take turns. Each prefetches the first half of each quarter of its own next keys, and
    // the second half of each quarter of what is read next.
    let far = QUARTER * token_bytes < PAGE_BYTES
        && is_run(&offsets[..count])
        && is_run(&offsets[count..]);
    let mut streams = Streams { starts: [[base; 4]; 2], advance: piece };
    for nth in 0..4 {
        let (bytes, own) = (count * token_bytes, base.wrapping_add(offsets[0]));
        streams.starts[0][nth] =
            base.wrapping_add(offsets[count]).wrapping_add((2 * nth + 1) * bytes / 8);
        streams.starts[1][nth] = own.wrapping_add((4 + nth) * bytes / 4);
    }

    let mut padded = [0; KEYS];
    for first in (0..count).step_by(KEYS) {
        let (start, left) = (offsets[first..].as_ptr(), count - first);
        let mut rows = CacheRows { offsets: start, count: left.min(KEYS), ..cache };
        if left < KEYS {
            padded.fill(offsets[count - 1]);
            padded[..left].copy_from_slice(&offsets[first..count]);
            rows.offsets = padded.as_ptr();
        }
        let later = &offsets[(first + KEYS).min(listed - KEYS)..][..KEYS];
        let (mut in_runs, mut tiles) = (true, first / KEYS * heads * blocks);
        if !far {
            (streams.advance, tiles) = (2 * piece, 0);
            for (nth, keys) in later.as_chunks::<QUARTER>().0.iter().enumerate() {
                streams.starts[0][nth] = base.wrapping_add(keys[0]);
                streams.starts[1][nth] = base.wrapping_add(keys[0]).wrapping_add(piece);
                in_runs &= is_run(keys);
            }
        }
        for head in 0..heads {
            let ahead = match in_runs {
                true => Lookahead::Streams { streams: &streams, tiles: tiles + head * blocks },
                false => Lookahead::Rows(later.as_ptr()),
            };
            visit(head, first, Step { rows, blocks, ahead });
            rows.base = rows.base.wrapping_add(head_stride);
        }
    }
}

impl Step {
    /// Prefetches a quarter of a tile's worth. A product spreads the four over its time, as a burst
    /// would fill the core's miss buffers and stall it.
    ///
    /// # Safety
    /// The step is being visited, and `quarter` is below 4.
    #[inline(always)]
    pub unsafe fn prefetch<F: BlockFormat>(self, block: usize, quarter: usize) {
        let last = self.blocks * F::BYTES - 1;
        match self.ahead {
            Lookahead::Streams { streams, tiles } => {
                // SAFETY: `steps` keeps them while it visits.
                let (Streams { starts, advance }, tile) = (unsafe { &*streams }, tiles + block);
                let start = starts[tile % 2][quarter % 4].wrapping_add(tile / 2 * advance);
                Level::L1.lines(start, QUARTER * F::BYTES);
            }
            // Line `block` of each row, if it has one: a block is shorter than a line.
            Lookahead::Rows(offsets) if block * LINE < last + LINE => {
                let base = self.rows.base.wrapping_add(last.min(block * LINE));
                for key in quarter * QUARTER..(quarter + 1) * QUARTER {
                    // SAFETY: `steps` took an offset for each key from within the list.
                    Level::L1.lines(base.wrapping_add(unsafe { *offsets.add(key) }), 1);
                }
            }
            Lookahead::Rows(_) => {}
        }
    }

    /// # Safety
    /// The step is readable, and has such a key and block.
    #[inline(always)]
    pub unsafe fn block<F: BlockFormat>(self, key: usize, block: usize) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe {
            in_a_register(self.rows.base.add(block * F::BYTES)).add(*self.rows.offsets.add(key))
        }
    }
}

/// The scale of one block of each of a step's keys.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Scales([MaybeUninit<u16>; KEYS]);

impl Scales {
    pub const UNSET: Self = Self([MaybeUninit::uninit(); KEYS]);

    /// Sets them all, with zeros past the last key, whose own scale may be infinite.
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

    /// Not 0 if a scale is negative, as no encoder of 8-bit codes makes it.
    ///
    /// # Safety
    /// All the scales have been set.
    #[inline(always)]
    pub unsafe fn negative_lanes<V: Vector>(&self) -> u32 {
        let mut lanes = 0;
        for nth in 0..KEYS / V::LANES {
            // SAFETY: the caller's promise.
            lanes |= unsafe { self.vector::<V>(nth) }.lanes_below(V::zero());
        }
        lanes
    }

    /// [`Self::vector`] for Q·K. An infinite scale becomes NaN, or its key could score -inf and go
    /// unnoticed.
    ///
    /// # Safety
    /// As for that function.
    #[inline(always)]
    pub unsafe fn finite_or_nan<V: Vector>(&self, nth: usize) -> V {
        // SAFETY: the caller's promise.
        let scales: V = unsafe { self.vector(nth) };
        scales.mul_add(V::zero(), scales)
    }
}

/// A vector's worth of lanes of a tile, with a byte for each code. The sum of a product runs down
/// a lane, so none goes across lanes.
pub type Column<V> = [V; WORDS];

/// One block of a step's keys: [`KEYS`] lanes, in columns.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Tile {
    words: [MaybeUninit<u32>; KEYS * WORDS],
    pub scales: Scales,
}

impl Tile {
    pub const UNSET: Self =
        Self { words: [MaybeUninit::uninit(); KEYS * WORDS], scales: Scales::UNSET };

    /// The columns from `first` on, which may be read once they have been set.
    #[inline(always)]
    pub fn columns<V: Vector>(&self, first: usize) -> *const Column<V> {
        self.words.as_ptr().cast::<Column<V>>().wrapping_add(first)
    }

    /// # Safety
    /// The tile has such a column and word.
    #[inline(always)]
    unsafe fn set<V: Vector>(&mut self, column: usize, word: usize, codes: V) {
        // SAFETY: the caller's promise.
        unsafe { *self.words.as_mut_ptr().cast::<V>().add(column * WORDS + word) = codes }
    }
}

impl Step {
    /// A column of a tile for Q·K: a lane has a key, and a word four of its channels. It sets those
    /// keys' scales. A tile's columns prefetch quarters 0 and 1.
    ///
    /// # Safety
    /// The step is readable, and has such a block and column.
    #[inline(always)]
    pub unsafe fn key_column<V: Vector, F: BlockFormat>(
        self,
        block: usize,
        column: usize,
        unsigned: bool,
        scales: &mut Scales,
    ) -> Column<V> {
        let per_quarter = KEYS / V::LANES / 2;
        if column.is_multiple_of(per_quarter) {
            // SAFETY: the caller's promise.
            unsafe { self.prefetch::<F>(block, column / per_quarter) };
        }
        let (mut stored, mut words) = ([[V::zero(); 4]; 2], [V::zero(); WORDS]);
        for i in 0..4 {
            let mut codes = [std::ptr::null(); 4];
            // SAFETY: the caller's promise.
            unsafe {
                for quad in 0..V::LANES / 4 {
                    codes[quad] = scales.take::<F>(self, column * V::LANES + 4 * quad + i, block);
                }
                match F::QUADS {
                    1 => stored[0][i] = V::load_quads(codes),
                    _ => [stored[0][i], stored[1][i]] = V::load_two_quads(codes),
                }
            }
        }
        for half in 0..2 {
            // A quad holds one half of a block's values, or both.
            let stored = V::transpose_quads(stored[half % F::QUADS]);
            for word in 0..4 {
                words[4 * half + word] = F::codes(stored[word], half, unsigned);
            }
        }
        // Otherwise each key gets a running pointer, and there are too few registers.
        keep_the_loop();
        words
    }

    /// Fills a tile with each [`Self::key_column`].
    ///
    /// # Safety
    /// The step is readable, and has such a block.
    #[inline(always)]
    pub unsafe fn load_keys<V: Vector, F: BlockFormat>(
        self,
        block: usize,
        unsigned: bool,
        tile: &mut Tile,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for column in 0..KEYS / V::LANES {
                let words = self.key_column::<V, F>(block, column, unsigned, &mut tile.scales);
                for word in 0..WORDS {
                    tile.set(column, word, words[word]);
                }
            }
        }
    }

    /// Fills a tile for P·V: a lane has a channel, and a word four of its keys. It
    /// prefetches quarters 0 and 1.
    ///
    /// # Safety
    /// The step is readable, and has such a block.
    #[inline(always)]
    pub unsafe fn load_values<V: Vector, F: BlockFormat>(
        self,
        block: usize,
        unsigned: bool,
        tile: &mut Tile,
    ) {
        let stored_columns = 16 * F::QUADS / V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            for quarter in 0..2 {
                self.prefetch::<F>(block, quarter);
                for i in 0..WORDS / 2 {
                    let (word, mut codes) = (quarter * WORDS / 2 + i, [std::ptr::null(); 4]);
                    for key in 0..4 {
                        codes[key] = tile.scales.take::<F>(self, 4 * word + key, block);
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
                                tile.set(column, word, F::codes(stored[nth], half, unsigned));
                            }
                        }
                    }
                }
                keep_the_loop();
            }
        }
    }
}
