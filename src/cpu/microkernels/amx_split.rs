//! Products of f32 on AMX, whose operands are split into *planes* of bf16.
//!
//! An f32 is exactly the sum of three planes: the first 8 bits of its significand, the next 8 and
//! the last 8. Of the nine products of two numbers' planes, three are below f32's rounding, and AMX
//! takes the other six in less time than one by FMA. A last plane of zeros, as an f16 has,
//! is left out, which changes no bit.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::matmul::{Micropanels, Shape, Words};
use crate::arena::Arena;
use crate::simd::amx::{ROW_BYTES, SIDE, Tiles};
use crate::simd::planes::{Line, Split, Square};
use crate::simd::prefetch::{Level, PrefetchRange, Prefetcher};

/// The steps of a sum that one tile holds.
pub const DEPTH: usize = 2 * SIDE;

/// What the lanes of a matrix's vectors run along.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lanes {
    /// The steps of the sum, as on a product's broadcast side.
    Steps,
    /// A *group* of [`SIDE`] rows or columns of the result, as in a micropanel.
    Group,
}

/// A matrix of f32. Vector `j` of line `i` is `i * strides[0] + j * strides[1]` vectors in.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub floats: &'a [f32],
    pub strides: [usize; 2],
    pub lanes: Lanes,
    /// Whatever is infinite or NaN counts as 0.
    pub finite: bool,
}

impl<'a> Source<'a> {
    pub fn new(floats: &'a [f32], strides: [usize; 2], lanes: Lanes) -> Self {
        Self { floats, strides, lanes, finite: false }
    }
}

impl<'a> From<Words<'a>> for Source<'a> {
    fn from(Words { words, row_stride, depth_stride }: Words<'a>) -> Self {
        let lanes = if depth_stride == 1 { Lanes::Steps } else { Lanes::Group };
        Self::new(words, [row_stride.max(depth_stride) / SIDE, 1], lanes)
    }
}

/// One side of a product.
pub struct Planes<'a> {
    /// By group, then by [`DEPTH`] steps, then by plane.
    tiles: &'a mut [Square],
    tiles_per_group: usize,
    split: Split,
    lanes: Lanes,
    /// The planes after this many are zeros.
    used: usize,
}

/// Planes from a group and a step on.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    lines: &'a [Line],
    lines_per_group: usize,
    split: Split,
    used: usize,
}

impl<'a> Planes<'a> {
    #[inline(never)]
    pub fn new(
        split: Split,
        lanes: Lanes,
        [groups, depth]: [usize; 2],
        arena: &mut Arena<'a>,
    ) -> Self {
        let tiles_per_group = depth.div_ceil(DEPTH) * split.planes();
        Self { tiles: arena.take(groups * tiles_per_group), tiles_per_group, split, lanes, used: 0 }
    }

    pub fn at(&self, place: [usize; 2]) -> Side<'_> {
        let Self { tiles_per_group, split, used, .. } = *self;
        let lines = self.tiles[self.first_tile(place)..].as_flattened();
        Side { lines, lines_per_group: tiles_per_group * SIDE, split, used }
    }

    fn first_tile(&self, [group, step]: [usize; 2]) -> usize {
        assert!(step.is_multiple_of(DEPTH));
        group * self.tiles_per_group + step / DEPTH * self.split.planes()
    }

    /// Fills so many groups and steps from a place on, and pads the steps with zeros. From the very
    /// start, it begins a new matrix.
    #[inline(never)]
    pub fn fill(&mut self, tiles: &Tiles, place: [usize; 2], size: [usize; 2], from: Source) {
        let (Source { floats, strides: [line, vector], lanes, finite }, [groups, depth]) =
            (from, size);
        let (first_tile, count) = (self.first_tile(place), self.split.planes());
        if first_tile == 0 {
            self.used = 1;
        }
        let [per_group, per_square] =
            if lanes == Lanes::Steps { [SIDE * line, vector] } else { [vector, SIDE * line] };
        let (lines, transposes) = (cast_slice::<f32, Line>(floats), lanes != self.lanes);
        tiles.run(
            #[inline(always)]
            move || {
                let mut staged = [Square::zeroed(); 2];
                for group in 0..groups {
                    for nth in 0..depth.div_ceil(DEPTH) {
                        let start = |half: usize| group * per_group + (2 * nth + half) * per_square;
                        let left = depth - nth * DEPTH;
                        let (squares, stride) = if left >= DEPTH && !transposes && !finite {
                            ([&lines[start(0)..], &lines[start(1)..]], line)
                        } else {
                            for (half, to) in staged.iter_mut().enumerate() {
                                let steps = left.saturating_sub(half * SIDE).min(SIDE);
                                let size = match lanes {
                                    Lanes::Steps if steps > 0 => [SIDE, steps],
                                    _ => [steps, SIDE],
                                };
                                let from = lines.get(start(half)..).unwrap_or_default();
                                tiles.stage((from, line), size, finite, to);
                                if transposes {
                                    tiles.transpose(to);
                                }
                            }
                            ([&staged[0][..], &staged[1][..]], 1)
                        };
                        let to = &mut self.tiles
                            [first_tile + group * self.tiles_per_group + nth * count..];
                        self.used = self.used.max(match self.split {
                            Split::Rounded => {
                                tiles.split::<2>(squares, stride, &mut to.as_chunks_mut().0[0])
                            }
                            Split::Exact => {
                                tiles.split::<3>(squares, stride, &mut to.as_chunks_mut().0[0])
                            }
                        });
                    }
                }
            },
        )
    }
}

impl<'a> Side<'a> {
    /// Micropanels in which each [`DEPTH`] steps have been replaced by their two rounded planes.
    pub fn in_place(Micropanels { vectors, stride }: Micropanels<&'a [f32]>) -> Self {
        Self { lines: cast_slice(vectors), lines_per_group: stride, split: Split::Rounded, used: 2 }
    }

    /// The first line, once so many groups are known to have `steps` tiles of each plane.
    fn checked(&self, groups: usize, steps: usize) -> *const Line {
        let len = (groups - 1) * self.lines_per_group + steps * self.split.planes() * SIDE;
        self.lines[..len].as_ptr()
    }
}

/// As [`super::matmul::Matmul::multiply`], for any number of micropanels. The rows are a multiple
/// of two groups.
#[inline(never)]
pub fn multiply(
    tiles: &Tiles,
    Shape { micropanels, rows, depth, accumulate }: Shape,
    [a, b]: [Side; 2],
    c: Micropanels<&mut [f32]>,
    prefetches: &[PrefetchRange],
) {
    let (groups, steps, planes) = (rows / SIDE, depth.div_ceil(DEPTH), a.split.planes());
    assert!(rows.is_multiple_of(2 * SIDE) && a.split == b.split);
    assert!(((micropanels - 1) * c.stride + rows) * SIDE <= c.vectors.len());
    let starts = [a.checked(groups, steps), b.checked(micropanels, steps)];
    let strides = [a.lines_per_group, b.lines_per_group];
    let (used, totals) = ([a.used, b.used], cast_slice_mut::<f32, Line>(c.vectors));
    let operands = move |micropanel: usize, group: usize, step: usize| {
        let start = |side: usize, group| {
            starts[side].wrapping_add(group * strides[side] + step * planes * SIDE)
        };
        [start(0, group), start(1, micropanel)]
    };
    let mut prefetcher = Prefetcher::new(prefetches, micropanels.div_ceil(2) * groups / 2 * steps);
    tiles.run(
        #[inline(always)]
        move || {
            let mut waiting = Waiting { sums: Zeroable::zeroed(), places: [None; 2] };
            for micropanel in (0..micropanels).step_by(2) {
                let both = micropanel + 1 < micropanels;
                for group in (0..groups).step_by(2) {
                    let at = |across: usize| (micropanel + across) * c.stride + group * SIDE;
                    tiles.zero::<0>();
                    tiles.zero::<1>();
                    tiles.zero::<2>();
                    tiles.zero::<3>();
                    for step in 0..steps.max(2) {
                        if step < steps {
                            let next = match (step + 1 < steps, group + 2 < groups) {
                                (true, _) => operands(micropanel, group, step + 1),
                                (false, true) => operands(micropanel, group + 2, 0),
                                (false, false) => operands(micropanel + 2, 0, 0),
                            };
                            let sides = [operands(micropanel, group, step), next];
                            // SAFETY: both sides were checked above.
                            unsafe { add_terms(tiles, sides, strides, both, used, planes) };
                            prefetcher.step();
                        }
                        waiting.join(tiles, step, totals);
                    }
                    let to: [*mut u8; 2] = if accumulate {
                        waiting.places = [Some(at(0)), both.then_some(at(1))];
                        waiting.sums.each_mut().map(|sums| sums.as_mut_ptr().cast())
                    } else {
                        let first = totals.as_mut_ptr();
                        [first.wrapping_add(at(0)).cast(), first.wrapping_add(at(1)).cast()]
                    };
                    // SAFETY: the totals were checked above.
                    unsafe {
                        tiles.store::<0>(to[0]);
                        tiles.store::<1>(to[0].add(SIDE * ROW_BYTES));
                        if both {
                            tiles.store::<2>(to[1]);
                            tiles.store::<3>(to[1].add(SIDE * ROW_BYTES));
                        }
                    }
                }
            }
            for across in 0..2 {
                waiting.join(tiles, across, totals);
            }
        },
    )
}

/// A block's sums start from 0 and join the totals once, since a long total would round away the
/// later planes' products. They wait here, to be added under the next block's products.
struct Waiting {
    /// For each of two micropanels: its sums, and their place among the totals.
    sums: [[Line; 2 * SIDE]; 2],
    places: [Option<usize>; 2],
}

impl Waiting {
    #[inline(always)]
    fn join(&mut self, tiles: &Tiles, nth: usize, totals: &mut [Line]) {
        if let Some(place) = self.places.get_mut(nth).and_then(Option::take) {
            tiles.add(&self.sums[nth], &mut totals[place..]);
        }
    }
}

/// Tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 two groups of `a`, and 6 and 7 two of `b`.
/// `b` is used again for the next groups of `a`, which is therefore streamed past it. Meanwhile the
/// `next` step's planes are prefetched, which pays while the core's other hardware thread is busy.
///
/// # Safety
/// The planes that are `used` are readable in two groups of `a`, and in one or `both` of `b`.
#[inline(always)]
unsafe fn add_terms(
    tiles: &Tiles,
    [[a, b], next]: [[*const Line; 2]; 2],
    [a_stride, b_stride]: [usize; 2],
    both: bool,
    [a_used, b_used]: [usize; 2],
    planes: usize,
) {
    let ahead = [next[0], next[0].wrapping_add(a_stride), next[1], next[1].wrapping_add(b_stride)];
    // A product, and a prefetch of the `$nth` quarter of the lines that fall to its term.
    macro_rules! dot {
        ($sums:literal, $a:literal, $b:literal, $nth:literal, $lines:expr) => {{
            tiles.dot::<false, $sums, $a, $b>();
            let (first, count): (usize, usize) = ($lines.start, $lines.len() / 4);
            for start in ahead {
                Level::L1.lines(start.wrapping_add(first + $nth * count).cast(), count * ROW_BYTES);
            }
        }};
    }
    // Each term keeps one side of the term before it. Tiles are not renamed, so the one that is loaded
    // first is the first to be done with.
    macro_rules! term {
        (a = $plane:literal, $lines:expr) => {{
            tiles.stream::<4>(a.add($plane * SIDE).cast());
            dot!(0, 4, 6, 0, $lines);
            if both {
                dot!(2, 4, 7, 1, $lines);
            }
            tiles.stream::<5>(a.add(a_stride + $plane * SIDE).cast());
            dot!(1, 5, 6, 2, $lines);
            if both {
                dot!(3, 5, 7, 3, $lines);
            }
        }};
        (b = $plane:literal, $lines:expr) => {{
            tiles.load::<6>(b.add($plane * SIDE).cast(), ROW_BYTES);
            dot!(0, 4, 6, 0, $lines);
            dot!(1, 5, 6, 1, $lines);
            if both {
                tiles.load::<7>(b.add(b_stride + $plane * SIDE).cast(), ROW_BYTES);
                dot!(2, 4, 7, 2, $lines);
                dot!(3, 5, 7, 3, $lines);
            }
        }};
    }
    // SAFETY: the caller's promise.
    unsafe {
        tiles.stream::<4>(a.cast());
        tiles.stream::<5>(a.add(a_stride).cast());
        if b_used == 3 {
            term!(b = 2, 32..40);
        }
        if b_used >= 2 {
            term!(b = 1, 0..12);
        }
        term!(b = 0, 12..24);
        if a_used == 3 {
            term!(a = 2, 44..48);
        }
        if a_used >= 2 {
            term!(a = 1, 24..32);
        }
        if planes == 3 {
            term!(b = 1, 40..44);
        }
    }
}
