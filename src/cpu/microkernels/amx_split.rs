//! Products of f32 on AMX, at f32's accuracy.
//!
//! An f32 is exactly the sum of three bf16, its *planes*: the first 8 bits of its significand, the
//! next 8 and the last 8. Of the nine products of two numbers' planes, three are below f32's
//! rounding, and AMX takes the other six in less time than one by FMA. Two planes give 16 bits in
//! three products.

use std::arch::x86_64::*;

use super::amx::begin;
use super::matmul::{Micropanels, Shape};
use crate::arena::Arena;
use crate::simd::amx::{Amx, ROW_BYTES, SIDE, Tiles};
use crate::simd::prefetch::{LINE, Level};

/// The steps of a sum that one tile holds. A word pairs step `i` with step `i + SIDE`, so neither
/// side needs a shuffle.
pub const DEPTH: usize = 2 * SIDE;

type Tile = [[u32; SIDE]; SIDE];

/// The planes of each side that are multiplied, in an order that reloads one side at a time.
const TERMS_OF_THREE: [[usize; 2]; 6] = [[2, 0], [1, 0], [0, 0], [0, 2], [0, 1], [1, 1]];
const TERMS_OF_TWO: [[usize; 2]; 3] = [[1, 0], [0, 0], [0, 1]];

/// One side of a product. A *group* is [`SIDE`] rows of the broadcast side, or a micropanel.
pub struct Planes<'a> {
    amx: Amx,
    /// By group, then by [`DEPTH`] steps, then by plane.
    tiles: &'a mut [Tile],
    planes: usize,
    tiles_per_group: usize,
}

/// Planes from a group and a step on.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    planes: &'a Planes<'a>,
    first_tile: usize,
}

impl<'a> Planes<'a> {
    /// `planes` is 2 or 3.
    #[inline(never)]
    pub fn new(
        amx: Amx,
        planes: usize,
        [groups, depth]: [usize; 2],
        arena: &mut Arena<'a>,
    ) -> Self {
        let tiles_per_group = depth.div_ceil(DEPTH) * planes;
        Self { amx, tiles: arena.take(groups * tiles_per_group), planes, tiles_per_group }
    }

    pub fn at(&self, [group, step]: [usize; 2]) -> Side<'_> {
        assert!(step.is_multiple_of(DEPTH));
        Side { planes: self, first_tile: group * self.tiles_per_group + step / DEPTH * self.planes }
    }

    /// Fills a group from [`SIDE`] rows, and pads its depth with zeros. The strides are in vectors:
    /// between rows, and between a row's vectors.
    #[inline(never)]
    pub fn split_rows(&mut self, group: usize, from: &[f32], strides: [usize; 2], depth: usize) {
        let start = |row: usize, step: usize| (row * strides[0] + step / SIDE * strides[1]) * SIDE;
        assert!(start(SIDE - 1, depth - 1) + SIDE <= from.len());
        // SAFETY: processors with AMX have AVX-512, and the lanes that are loaded were checked.
        unsafe {
            self.split(group, depth, |row, step| {
                let lanes = (1u32 << depth.saturating_sub(step).min(SIDE)) - 1;
                (from.as_ptr().wrapping_add(start(row, step)), lanes as u16)
            })
        }
    }

    /// Fills a group from a micropanel, likewise.
    #[inline(never)]
    pub fn split_micropanel(&mut self, group: usize, from: &[f32], depth: usize) {
        assert!(depth * SIDE <= from.len());
        // SAFETY: as above.
        unsafe {
            self.split(group, depth, |row, step| {
                let lanes = if step + row < depth { u16::MAX } else { 0 };
                (from.as_ptr().wrapping_add((step + row) * SIDE), lanes)
            })
        }
    }

    /// `locate(row, step)` gives the vector for half of a tile's row, and its lanes that count.
    #[target_feature(enable = "avx512f")]
    unsafe fn split(
        &mut self,
        group: usize,
        depth: usize,
        locate: impl Fn(usize, usize) -> (*const f32, u16),
    ) {
        // For `vfixupimm`: the classes of NaN and infinity give 0, and the others stay.
        let zero_unless_finite = _mm512_set1_epi32(0x1188_1188);
        let [top_8, top_16] = [_mm512_set1_epi32(-1 << 16), _mm512_set1_epi32(-1 << 8)];
        let three = self.planes == 3;
        let tiles = &mut self.tiles[group * self.tiles_per_group..][..self.tiles_per_group];
        for nth in 0..depth.div_ceil(DEPTH) {
            let [first, second, third @ ..] = &mut tiles[nth * self.planes..][..self.planes] else {
                unreachable!("there are two planes or three")
            };
            for row in 0..SIDE {
                let planes_of = |half: usize| {
                    let (from, lanes) = locate(row, nth * DEPTH + half);
                    // SAFETY: the caller's promise.
                    let value = unsafe { _mm512_maskz_loadu_ps(lanes, from) };
                    // An infinity is left to the last plane, which meets only the other side's
                    // first. In the first, it would meet zeros and give NaN.
                    let finite = _mm512_fixupimm_ps::<0>(value, value, zero_unless_finite);
                    let top = |bits| {
                        _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(finite), bits))
                    };
                    let (one, two) = (top(top_8), if three { top(top_16) } else { value });
                    [one, _mm512_sub_ps(two, one), _mm512_sub_ps(value, two)]
                };
                let (low, high) = (planes_of(0), planes_of(SIDE));
                let words = |plane: usize| {
                    let low = _mm512_srli_epi32::<16>(_mm512_castps_si512(low[plane]));
                    let high = _mm512_and_si512(_mm512_castps_si512(high[plane]), top_8);
                    // SAFETY: any bits are words.
                    unsafe {
                        std::mem::transmute::<__m512i, [u32; SIDE]>(_mm512_or_si512(low, high))
                    }
                };
                (first[row], second[row]) = (words(0), words(1));
                if let [third] = third {
                    third[row] = words(2);
                }
            }
        }
    }
}

impl Side<'_> {
    /// The first tile, once so many groups are known to have `depth` steps.
    fn checked(&self, groups: usize, depth: usize) -> *const Tile {
        let Planes { ref tiles, planes, tiles_per_group, .. } = *self.planes;
        let len = (groups - 1) * tiles_per_group + depth.div_ceil(DEPTH) * planes;
        tiles[self.first_tile..][..len].as_ptr()
    }
}

/// As [`super::matmul::Matmul::multiply`], for any number of micropanels. The rows are a multiple
/// of two groups.
pub fn multiply(shape: Shape, a: Side, b: Side, c: Micropanels<&mut [f32]>) {
    let Shape { micropanels, rows, depth, accumulate } = shape;
    assert!(rows.is_multiple_of(2 * SIDE) && a.planes.planes == b.planes.planes);
    assert!(((micropanels - 1) * c.stride + rows) * SIDE <= c.vectors.len());
    let (groups, steps) = (rows / SIDE, depth.div_ceil(DEPTH));
    let starts = [a.checked(groups, depth), b.checked(micropanels, depth)];
    let strides = [a.planes.tiles_per_group, b.planes.tiles_per_group];
    let (tiles, planes) = (&a.planes.amx.configure(), a.planes.planes);
    // A last micropanel on its own is taken twice, and both results go to the same place.
    let beside = |micropanel: usize| usize::from(micropanel + 1 < micropanels);
    let operands = |micropanel: usize, group: usize, step: usize| {
        let a = starts[0].wrapping_add(group * strides[0] + step * planes);
        let b = starts[1].wrapping_add(micropanel * strides[1] + step * planes);
        [[a, a.wrapping_add(strides[0])], [b, b.wrapping_add(beside(micropanel) * strides[1])]]
    };
    let first_sum = c.vectors.as_mut_ptr().cast::<u8>();
    for micropanel in (0..micropanels).step_by(2) {
        for group in (0..groups).step_by(2) {
            let sums = |down: usize, across: usize| {
                let run = micropanel + across * beside(micropanel);
                first_sum.wrapping_add((run * c.stride + (group + down) * SIDE) * ROW_BYTES)
            };
            // SAFETY: both sides and the sums were checked above.
            unsafe {
                begin::<0>(tiles, sums(0, 0), accumulate);
                begin::<1>(tiles, sums(1, 0), accumulate);
                begin::<2>(tiles, sums(0, 1), accumulate);
                begin::<3>(tiles, sums(1, 1), accumulate);
                for step in 0..steps {
                    let next = match (step + 1 < steps, group + 2 < groups) {
                        (true, _) => operands(micropanel, group, step + 1),
                        (false, true) => operands(micropanel, group + 2, 0),
                        (false, false) => operands(micropanel + 2, 0, 0),
                    };
                    let operands = operands(micropanel, group, step);
                    if planes == 3 {
                        add_terms(tiles, operands, next, 3, TERMS_OF_THREE);
                    } else {
                        add_terms(tiles, operands, next, 2, TERMS_OF_TWO);
                    }
                }
                tiles.store::<0>(sums(0, 0));
                tiles.store::<1>(sums(1, 0));
                tiles.store::<2>(sums(0, 1));
                tiles.store::<3>(sums(1, 1));
            }
        }
    }
}

/// Tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 two groups of `a`, and 6 and 7 two of `b`.
/// Meanwhile it prefetches the `next` step's planes.
#[inline(always)]
unsafe fn add_terms<const N: usize>(
    tiles: &Tiles,
    [a, b]: [[*const Tile; 2]; 2],
    next: [[*const Tile; 2]; 2],
    planes: usize,
    terms: [[usize; 2]; N],
) {
    for nth in 0..N {
        let [a_plane, b_plane] = terms[nth];
        let changes =
            |at: usize, side: usize| at.is_multiple_of(N) || terms[at][side] != terms[at - 1][side];
        // SAFETY: `multiply` has checked every plane.
        unsafe {
            if changes(nth, 0) {
                tiles.load::<4>(a[0].add(a_plane).cast(), ROW_BYTES);
            }
            if changes(nth, 1) {
                tiles.load::<6>(b[0].add(b_plane).cast(), ROW_BYTES);
            }
            tiles.dot::<false, 0, 4, 6>();
            if changes(nth, 0) {
                tiles.load::<5>(a[1].add(a_plane).cast(), ROW_BYTES);
            }
            if changes(nth, 1) {
                tiles.load::<7>(b[1].add(b_plane).cast(), ROW_BYTES);
            }
        }
        // Tiles are not renamed, so the one that is loaded next is the first to be done with.
        if changes(nth + 1, 0) {
            tiles.dot::<false, 2, 4, 7>();
            tiles.dot::<false, 1, 5, 6>();
        } else {
            tiles.dot::<false, 1, 5, 6>();
            tiles.dot::<false, 2, 4, 7>();
        }
        tiles.dot::<false, 3, 5, 7>();
        let bytes = (planes * size_of::<Tile>() / N).next_multiple_of(LINE);
        for tile in next.as_flattened() {
            Level::L1.lines(tile.cast::<u8>().wrapping_add(nth * bytes), bytes);
        }
    }
}
