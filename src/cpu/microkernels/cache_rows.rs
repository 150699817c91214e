//! The order in which the decode kernel reads a cache in place, and what it prefetches meanwhile.

use crate::simd::prefetch::{Level, PrefetchRange};
use crate::simd::stored::Stored;
use crate::simd::{Vector, in_a_register, keep_the_loop};

/// The most keys that one head takes before the next head has its turn. In a [B,S,H,D] cache each
/// is a stream for the hardware prefetcher, which follows only so many.
pub const STEP: usize = 16;
/// The tiles prefetch up to three steps ahead, and those of the block formats take two steps at once.
pub const AHEAD: usize = 4 * STEP;
/// A prefetch that is nearer than this does not cover main memory's latency.
const DISTANCE_BYTES: usize = 8 << 10;
/// See `decode::streams`. Eight gain 4% more on a dense cache, but lose 15% on pages.
pub const STREAMS: usize = 4;

/// The same rows of some heads of a cache.
#[derive(Clone, Copy)]
pub struct CacheRows {
    pub base: *const u8,
    pub heads: usize,
    /// In bytes, as the offsets are.
    pub head_stride: usize,
    /// The rows' distances from `base`, up to `AHEAD` past the last whole step. Those of `count`,
    /// rounded up to a step, must be readable. The rest are only prefetched, and may wrap.
    pub offsets: *const usize,
    pub count: usize,
    pub vectors: usize,
    /// The elements that a row lacks of whole vectors. Its last vector is then read that much earlier,
    /// and those lanes are dropped. Only the general tiles take any.
    pub overlap: usize,
    /// [`STEP`] keys, or half as many. Tiles that span whole rows may take all of a lone head's.
    pub step: usize,
    /// A step of all the heads that is larger than this would crowd the cache that it is prefetched
    /// into, and is prefetched head by head.
    pub lookahead_bytes: usize,
    /// Head by head, the next head's step is prefetched, or one this many keys later: see
    /// [`extra_distance`].
    pub extra_distance: usize,
    /// Where to prefetch to, for tiles that have the choice: see [`farthest_level`].
    pub prefetch: Level,
    /// The rows take turns among [`STREAMS`], which the tiles may prefetch side by side.
    pub in_streams: bool,
}

/// The keys that it takes for a few heads of short rows to be prefetched early enough.
#[inline]
pub fn extra_distance(heads: usize, row_bytes: usize) -> usize {
    let lacking = (DISTANCE_BYTES / STEP).saturating_sub(row_bytes);
    (lacking / (heads * row_bytes).max(1) * STEP).min(AHEAD - 2 * STEP)
}

/// The choice of a level is a branch in the inner loops, so tiles have it only where it is known to
/// pay: an 8-bit cache is bound by arithmetic, and Zen 4 has AVX-512.
pub const fn farthest_level<V: Vector, T: Stored>() -> Level {
    if V::LANES == 16 && T::BYTES > 1 { Level::L2 } else { Level::L1 }
}

/// The rows that a tile prefetches: as many as it reads.
#[derive(Clone, Copy)]
pub(super) enum Lookahead {
    /// The bytes from this address on, in address order whatever the tiles' own is. Main memory is
    /// a third slower when a page is read column by column.
    Contiguous(*const u8),
    /// Rows that lie apart, laid out as [`CacheRows`] are.
    Rows(*const u8, *const usize),
    /// For the tiles after a step's first, which has prefetched for them. Callers pass it as a
    /// constant, so that the loop needs no test.
    Nothing,
}

impl Lookahead {
    #[inline(always)]
    pub fn fetch<V: Vector, T: Stored, const N: usize>(
        self,
        level: Level,
        starts: [*const u8; N],
        bytes: usize,
    ) {
        match (self, level.min(farthest_level::<V, T>())) {
            (Self::Nothing, _) => {}
            (_, Level::L1) => starts.into_iter().for_each(|start| Level::L1.lines(start, bytes)),
            (_, Level::L2) => {
                // Or the compiler would compute every line's address before the branch, and spill.
                keep_the_loop();
                starts.into_iter().for_each(|start| Level::L2.lines(in_a_register(start), bytes))
            }
        }
    }

    /// A base, and an offset for each key, for a tile that reads `WIDTH` columns of `rows`.
    #[inline(always)]
    pub fn of_columns<V: Vector, T: Stored, const WIDTH: usize>(
        self,
        rows: CacheRows,
        first_column: usize,
    ) -> (*const u8, *const usize) {
        let skipped = first_column * V::LANES * T::BYTES;
        match self {
            Self::Contiguous(start) => (
                start.wrapping_add(skipped * rows.step),
                const { &multiples(WIDTH * V::LANES * T::BYTES) }.as_ptr(),
            ),
            Self::Rows(base, offsets) => (base.wrapping_add(skipped), offsets),
            Self::Nothing => (rows.base, rows.offsets),
        }
    }

    /// A range for each of a step's rows.
    ///
    /// # Safety
    /// `self` came from [`CacheRows::steps`].
    #[inline(always)]
    pub unsafe fn ranges(self, row_bytes: usize) -> [PrefetchRange; STEP] {
        let mut ranges = [[0; 2]; STEP];
        for (key, range) in ranges.iter_mut().enumerate() {
            let start = match self {
                Self::Contiguous(start) => start.wrapping_add(key * row_bytes),
                // SAFETY: `AHEAD` offsets follow each step.
                Self::Rows(base, offsets) => base.wrapping_add(unsafe { *offsets.add(key) }),
                Self::Nothing => break,
            };
            *range = [start.addr(), start.addr().wrapping_add(row_bytes)];
        }
        ranges
    }
}

impl CacheRows {
    #[inline(always)]
    pub(super) fn row_bytes<V: Vector, T: Stored>(self) -> usize {
        (self.vectors * V::LANES - self.overlap) * T::BYTES
    }

    /// The vectors of a row that do not overlap the one before.
    #[inline(always)]
    pub(super) fn whole_vectors(self) -> usize {
        self.vectors - usize::from(self.overlap > 0)
    }

    /// Calls `visit(head, first key, rows, next)` for each step of each head, in address order.
    /// `WHOLE_ROWS` says that its tiles read, and so prefetch, row by row.
    ///
    /// # Safety
    /// The offsets are as their field says.
    #[inline(always)]
    pub(super) unsafe fn steps<const WHOLE_ROWS: bool>(
        self,
        row_bytes: usize,
        mut visit: impl FnMut(usize, usize, Self, Lookahead),
    ) {
        // SAFETY: `AHEAD` offsets follow each step. A wrong guess only wastes some prefetches.
        let start_if_even = |offsets: *const usize, stride: usize| unsafe {
            let (first, last) = (*offsets, *offsets.add(STEP - 1));
            (last.wrapping_sub(first) == (STEP - 1) * stride).then_some(first)
        };
        let (all_heads, step_bytes) = (self.heads * row_bytes, self.step * row_bytes);
        let side_by_side = self.head_stride == row_bytes
            && STEP * all_heads <= self.lookahead_bytes
            && self.step <= STEP;
        let mut first = 0;
        while first < self.count {
            let (offsets, count) =
                (self.offsets.wrapping_add(first), self.step.min(self.count - first));
            let later = offsets.wrapping_add(self.step.min(STEP));
            let contiguous = if side_by_side { start_if_even(later, all_heads) } else { None };
            for head in 0..self.heads {
                let base = self.base.wrapping_add(head * self.head_stride);
                let (next_base, next_offsets) = match head + 1 < self.heads {
                    true => (base.wrapping_add(self.head_stride), offsets),
                    false => (self.base, later),
                };
                let next_offsets = next_offsets.wrapping_add(self.extra_distance);
                let own = if WHOLE_ROWS { None } else { start_if_even(next_offsets, row_bytes) };
                let next = match (contiguous, own) {
                    (Some(start), _) => Lookahead::Contiguous(
                        self.base.wrapping_add(start).wrapping_add(head * step_bytes),
                    ),
                    (_, Some(start)) => Lookahead::Contiguous(next_base.wrapping_add(start)),
                    _ => Lookahead::Rows(next_base, next_offsets),
                };
                visit(head, first, Self { base, offsets, count, ..self }, next);
            }
            first += self.step;
        }
    }
}

const fn multiples(of: usize) -> [usize; STEP] {
    let (mut all, mut nth) = ([0; STEP], 0);
    while nth < STEP {
        all[nth] = nth * of;
        nth += 1;
    }
    all
}
