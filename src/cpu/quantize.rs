//! Quantises float rows of Q or K to int8, for `precision="int8"`. It takes a row in each lane, so
//! that nothing crosses lanes.
//!
//! Both are first turned by one signed Hadamard matrix. That keeps their products, and spreads an
//! outlier, which would else set the row's step, over all the channels.

use super::microkernels::Format;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::problem::AttentionProblem;
use crate::simd::{ROUNDER, Vector, keep_the_loop, transpose, vectorized};

/// Arbitrary. Without them a row that is constant over its channels would become an outlier.
const SIGNS: [f32; 128] = {
    let (bits, mut signs, mut i) = (0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834_u128, [1.0; 128], 0);
    while i < signs.len() {
        signs[i] = if bits >> i & 1 == 0 { 1.0 } else { -1.0 };
        i += 1;
    }
    signs
};

pub struct Quantizer<'a, V> {
    /// A row for each lane, padded with zeros to whole vectors.
    rows: &'a mut [V],
    /// Their transpose: a vector for each channel.
    channels: &'a mut [V],
    /// The result, likewise transposed, and padded with zeros to whole squares.
    words: &'a mut [V],
    size: usize,
    /// A rotation needs both sides, so there is none if the caller has quantised one to int8.
    rotates: bool,
}

impl<'a, V: Vector> Quantizer<'a, V> {
    /// For rows that are to fill `depth` words. With none, it takes no memory.
    pub fn new(problem: &AttentionProblem, depth: usize, arena: &mut Arena<'a>) -> Self {
        let padded = if depth == 0 { 0 } else { problem.head_size.next_multiple_of(V::LANES) };
        let (rows, channels) = (arena.take(padded), arena.take(padded));
        let words = arena.take(depth.next_multiple_of(V::LANES));
        words.fill(V::zero());
        let rotates = [problem.q.values.dtype, problem.k.values.dtype]
            .iter()
            .all(|&dtype| dtype != DType::I8);
        Self { rows, channels, words, size: problem.head_size, rotates }
    }

    /// Where a lane's row is to be put.
    #[inline(always)]
    pub fn row(&mut self, lane: usize) -> &mut [V] {
        let vectors = self.rows.len() / V::LANES;
        &mut self.rows[lane * vectors..][..vectors]
    }

    /// Takes in the rows, and returns their channels, which may be changed before
    /// [`Self::quantize`].
    pub fn transpose(&mut self) -> &mut [V] {
        let (rows, channels, vectors) =
            (&*self.rows, &mut *self.channels, self.rows.len() / V::LANES);
        vectorized!(V, {
            for (column, square) in channels.chunks_exact_mut(V::LANES).enumerate() {
                transpose(|lane| rows[lane * vectors + column], |i, vector| square[i] = vector);
            }
        });
        &mut self.channels[..self.size]
    }

    /// Returns the words in an integer format, and each row's scale and sum.
    pub fn quantize(&mut self, format: Format) -> (&[V], V, V) {
        let (channels, words, size, rotates) =
            (&mut *self.channels, &mut *self.words, self.size, self.rotates);
        let (scale, sum) = vectorized!(V, {
            if rotates {
                // The longest run that is a power of two, at the start and, if that leaves any, at
                // the end.
                let run = 1 << size.ilog2();
                hadamard(&mut channels[..run]);
                if run < size {
                    hadamard(&mut channels[size - run..size]);
                }
            }
            // As integers, magnitudes keep their order and a NaN is above them all.
            let mut largest = V::zero();
            for &channel in &channels[..size] {
                largest = largest.zip_bits(channel, |largest, bits| largest.max(bits & !(1 << 31)));
            }
            // A scale of 0 or NaN decides the scores alone, whatever the integers.
            let (inverse, channels) =
                (V::splat(127.0) / largest, &channels[..size.next_multiple_of(4)]);
            let sum = match format {
                Format::I16 => {
                    round_and_pack::<V, 2>(&channels[..size.next_multiple_of(2)], inverse, words)
                }
                _ => round_and_pack::<V, 4>(channels, inverse, words),
            };
            (largest / V::splat(127.0), sum.if_finite(sum, V::zero()))
        });
        (self.words, scale, sum)
    }
}

/// Packs `N` channels, times `factor`, into each word as integers. Returns the integers' sum.
#[inline(always)]
fn round_and_pack<V: Vector, const N: usize>(channels: &[V], factor: V, words: &mut [V]) -> V {
    let (width, mut sums) = (32 / N as u32, [V::zero(); N]);
    for (word, channels) in words.iter_mut().zip(channels.as_chunks::<N>().0) {
        let mut packed = V::zero();
        for i in 0..N {
            let rounded = channels[i].mul_add(factor, V::splat(ROUNDER));
            sums[i] = sums[i] + (rounded - V::splat(ROUNDER));
            packed =
                packed.zip_bits(rounded, |packed, bits| packed >> width | bits << (32 - width));
        }
        *word = packed;
        keep_the_loop();
    }
    let mut sum = V::zero();
    for part in sums {
        sum = sum + part;
    }
    sum
}

/// The orthonormal Walsh-Hadamard transform of the channels times [`SIGNS`]. They are a power of
/// two.
#[inline(always)]
fn hadamard<V: Vector>(channels: &mut [V]) {
    /// Two rounds of butterflies at once, which halves the loads and stores.
    #[inline(always)]
    fn radix_4<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
        let (a, b, c, d) = (a + b, a - b, c + d, c - d);
        [a + c, b + d, a - c, b - d]
    }
    let (len, gain) = (channels.len(), (channels.len() as f32).sqrt().recip());
    if len < 4 {
        return;
    }
    for (four, signs) in
        channels.as_chunks_mut::<4>().0.iter_mut().zip(SIGNS.as_chunks::<4>().0.iter().cycle())
    {
        let mut signed = *four;
        for i in 0..4 {
            signed[i] = signed[i] * V::splat(signs[i] * gain);
        }
        *four = radix_4(signed);
    }
    let mut apart = 4;
    while 4 * apart <= len {
        for run in channels.chunks_exact_mut(4 * apart) {
            for i in 0..apart {
                let at = [i, i + apart, i + 2 * apart, i + 3 * apart];
                [run[at[0]], run[at[1]], run[at[2]], run[at[3]]] =
                    radix_4([run[at[0]], run[at[1]], run[at[2]], run[at[3]]]);
                keep_the_loop();
            }
        }
        apart *= 4;
    }
    let (low, high) = channels.split_at_mut(apart);
    for (a, b) in low.iter_mut().zip(high) {
        (*a, *b) = (*a + *b, *a - *b);
        keep_the_loop();
    }
}
