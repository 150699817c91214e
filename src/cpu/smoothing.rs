//! K smoothing. Real keys share large offsets, which would use up the range of `precision="int8"`.
//!
//! A pre-pass finds a few directions in which a head's keys cluster. Each key loses its component
//! along the nearest, and its scores get that back in f32. Unlike subtracting a mean, this never
//! lengthens a key. And as only the samples' directions count, keys that a row cannot see, whatever
//! their size, form clusters of their own or none.

use std::array::from_fn;

use super::encode::real_values;
use super::key_lists;
use super::sequence::Sequence;
use crate::addends;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::simd::{Vector, floats, rows, vectorized};

/// As many as [`Vector::sums`] adds up at once.
pub const DIRECTIONS: usize = 4;
const SAMPLES: usize = 32;
/// A mask's addend below this takes a key out of the sample.
const OUTWEIGHED: f32 = -100.0;

/// The products of a row with [`DIRECTIONS`] others that lie one after another.
#[inline(always)]
fn products<V: Vector>(row: &[V], others: &[V]) -> [f32; DIRECTIONS] {
    let mut sums = [V::zero(); DIRECTIONS];
    for (nth, sum) in sums.iter_mut().enumerate() {
        for (&x, &y) in row.iter().zip(&others[nth * row.len()..]) {
            *sum = x.mul_add(y, *sum);
        }
    }
    V::sums(sums)
}

/// The components along each direction of the rows in the lanes of `channels`.
#[inline(always)]
pub fn components<V: Vector>(channels: &[V], directions: &[V]) -> [V; DIRECTIONS] {
    let (directions, mut sums) = (split(directions, channels.len()), [V::zero(); DIRECTIONS]);
    for (i, &channel) in channels.iter().enumerate() {
        for nth in 0..DIRECTIONS {
            sums[nth] = channel.mul_add(V::splat(directions[nth][i]), sums[nth]);
        }
    }
    sums
}

/// Takes from the key in each lane its component along the nearest direction. Returns that
/// direction's index, as the bits of a u32, and the component.
#[inline(always)]
pub fn smooth<V: Vector>(channels: &mut [V], directions: &[V]) -> (V, V) {
    let all = components(channels, directions);
    // The components to take away: 0 along all the directions but one.
    let (mut taken, mut index, mut length) = ([V::zero(); DIRECTIONS], V::zero(), all[0]);
    taken[0] = length;
    for nth in 1..DIRECTIONS {
        let (best, other) = (length.max(V::zero() - length), all[nth].max(V::zero() - all[nth]));
        for earlier in &mut taken[..nth] {
            *earlier = best.if_below(other, V::zero(), *earlier);
        }
        taken[nth] = best.if_below(other, all[nth], V::zero());
        index = best.if_below(other, V::splat(f32::from_bits(nth as u32)), index);
        length = best.if_below(other, all[nth], length);
    }
    let directions = split(directions, channels.len());
    for (i, channel) in channels.iter_mut().enumerate() {
        for nth in 0..DIRECTIONS {
            *channel = taken[nth].mul_add(V::splat(-directions[nth][i]), *channel);
        }
    }
    (index, length)
}

/// The first `size` elements of each direction.
#[inline(always)]
fn split<V: Vector>(directions: &[V], size: usize) -> [&[f32]; DIRECTIONS] {
    let stride = directions.len() / DIRECTIONS * V::LANES;
    from_fn(
        #[inline(always)]
        |nth| &floats(directions)[nth * stride..][..size],
    )
}

/// Room for [`find_directions`], at this many vectors a key.
pub fn samples<'a, V: Vector>(vectors: usize, arena: &mut Arena<'a>) -> &'a mut [V] {
    arena.take(SAMPLES * vectors)
}

/// The pre-pass. Each direction has a length of 1, or is zeros.
pub fn find_directions<V: Vector>(
    sequence: &Sequence,
    head: usize,
    samples: &mut [V],
    directions: &mut [V],
) {
    if !sample(sequence, head, OUTWEIGHED, samples) {
        sample(sequence, head, f32::MIN, samples);
    }
    vectorized!(V, {
        let vectors = directions.len() / DIRECTIONS;
        // The square of each pair's cosine, with its sign. Unrelated keys give about 1 / D.
        let mut affinity = [[0.0f32; SAMPLES]; SAMPLES];
        for (sample, affinity) in samples.chunks(vectors).zip(&mut affinity) {
            for (others, affinity) in
                samples.chunks(DIRECTIONS * vectors).zip(affinity.as_chunks_mut().0)
            {
                *affinity = products(sample, others).map(|cosine| cosine * cosine.abs());
            }
        }
        let mut nearest = [0.0f32; SAMPLES];
        for direction in directions.chunks_mut(vectors) {
            let weights = next_cluster(&affinity, &mut nearest);
            direction.fill(V::zero());
            for (sample, weight) in samples.chunks(vectors).zip(weights) {
                for (sum, &x) in direction.iter_mut().zip(sample) {
                    *sum = x.mul_add(V::splat(weight), *sum);
                }
            }
            normalize(direction);
        }
    })
}

/// Greedily, the sample that most raises each one's affinity to its `nearest` cluster becomes a
/// centre. Returns each sample's weight in that cluster.
#[inline(never)]
fn next_cluster(
    affinity: &[[f32; SAMPLES]; SAMPLES],
    nearest: &mut [f32; SAMPLES],
) -> [f32; SAMPLES] {
    let mut gains = [0.0f32; SAMPLES];
    for (affinity, nearest) in affinity.iter().zip(*nearest) {
        gains = from_fn(|i| gains[i] + (affinity[i].abs() - nearest).max(0.0));
    }
    let center = (0..SAMPLES).max_by(|&a, &b| gains[a].total_cmp(&gains[b])).unwrap_or(0);
    let mut weights = affinity[center];
    *nearest = from_fn(|i| nearest[i].max(weights[i].abs()));
    // The centre counts as its nearest neighbour does, so that its own noise averages out.
    weights[center] = 0.0;
    weights[center] = weights.iter().fold(1e-3, |most, weight| weight.abs().max(most));
    weights
}

/// Takes a key from each of [`SAMPLES`] ranges, which are shorter towards the start, since a causal
/// row may see only that. A key needs an addend of `least` from the mask. False if none has.
#[inline(never)]
fn sample<V: Vector>(sequence: &Sequence, head: usize, least: f32, samples: &mut [V]) -> bool {
    let (problem, keys, last_row) = (sequence.problem, sequence.keys(), sequence.rows() - 1);
    let rows = [last_row, last_row / 2, 0].map(|row| sequence.row_at(head, row));
    let shown = |&key: &usize| {
        problem
            .mask
            .as_ref()
            .is_none_or(|mask| rows.iter().any(|&at| addends::one(mask, at, key) >= least))
    };
    let start = |nth: usize| {
        keys.start + (keys.len() * nth * nth / (SAMPLES * SAMPLES)).max(nth.min(keys.len()))
    };
    let mut found = false;
    for (nth, sample) in samples.chunks_mut(samples.len() / SAMPLES).enumerate() {
        let mut range = match &problem.key_lists {
            Some(lists) => key_lists::sample(sequence, lists, head, nth, SAMPLES),
            None => start(nth)..start(nth + 1),
        };
        let Some(key) = range.find(shown) else {
            sample.fill(V::zero());
            continue;
        };
        let (page, slot) = problem.batch.locate(sequence.index, key);
        vectorized!(V, {
            real_values(&problem.k, [page, head, slot], 1.0, sample);
            normalize(sample);
        });
        found = true;
    }
    found
}

/// Scales a row to a length of 1, or to zeros if it has no direction.
#[inline(always)]
fn normalize<V: Vector>(row: &mut [V]) {
    // Dividing by the largest element first keeps the squares in range.
    let (scale, mut squares) = (rows::symmetric_scale(DType::I8, floats(row)), V::zero());
    if !scale.is_normal() {
        return row.fill(V::zero());
    }
    for x in row.iter_mut() {
        *x = *x * V::splat(scale.recip());
        squares = x.mul_add(*x, squares);
    }
    let inverse = V::splat(squares.sum().sqrt().recip());
    for x in row {
        *x = *x * inverse;
    }
}
