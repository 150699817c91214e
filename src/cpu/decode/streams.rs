//! Reads a block of a cache as four streams, a key from each in turn.
//!
//! An Intel or Zen 3 core reads main memory a quarter to a half faster from four pages at once than
//! from one, and L2 about 4% slower. A model's other layers have flushed the caches by its next step.
//!
//! The order of keys is nothing to a softmax, as long as no key has anything of its own: a scale, a
//! bias, or a row that doesn't see it.

use super::BLOCK;
use crate::cpu::catalogue::{INTERLEAVED_STREAMS, is_avx2};
use crate::cpu::microkernels::cache_rows::STREAMS;
use crate::cpu::microkernels::few_registers;
use crate::cpu::tuning::Tuning;
use crate::dtype::DType;
use crate::feature::Features;
use crate::problem::{AttentionProblem, Input};
use crate::simd::Vector;

const PAGE_BYTES: usize = 4 << 10;

/// The order of reading. K and V share one, since their rows must pair up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Streams {
    token_bytes: usize,
}

impl Streams {
    /// `None` if the problem's keys are to be read in their own order.
    pub fn of<V: Vector>(
        problem: &AttentionProblem,
        features: Features,
        tuning: &Tuning,
    ) -> Option<Self> {
        let [fewest, most] =
            tuning.stream_token_bytes.filter(|_| INTERLEAVED_STREAMS.supports(features))?;
        // The order decides bits, so this is not the tokens' stride, which may depend on the batch.
        let token_bytes = |Input { values, .. }: &Input| {
            let heads = if values.strides[1] < values.strides[2] { values.shape[1] } else { 1 };
            let bytes = (values.shape[3] * values.dtype.size()).saturating_mul(heads);
            let in_place = values.head_size().is_multiple_of(V::LANES)
                && (V::SPECIALIZES || values.dtype == DType::F32);
            let gains = !tuning.prefetches_streams
                || is_avx2::<V>() && few_registers::fits(values.head_size() / V::LANES);
            (in_place && gains && (fewest..=most).contains(&bytes)).then_some(bytes)
        };
        Some(Self { token_bytes: token_bytes(&problem.k)?.min(token_bytes(&problem.v)?) })
    }

    /// Reorders the offsets of a block of keys. If they all rise by a `stride`, the first few will
    /// do.
    #[inline(always)]
    pub fn reorder(self, offsets: &mut [usize], keys: usize, stride: Option<usize>) {
        let len = keys / STREAMS;
        if len * self.token_bytes < PAGE_BYTES {
            return;
        }
        if let Some(stride) = stride {
            let (first, apart) = (offsets[0], len * stride);
            let starts: [_; STREAMS] = std::array::from_fn(|stream| first + stream * apart);
            for (turn, offsets) in
                offsets.as_chunks_mut::<STREAMS>().0.iter_mut().take(len).enumerate()
            {
                for stream in 0..STREAMS {
                    offsets[stream] = starts[stream] + turn * stride;
                }
            }
        } else {
            let mut rising = [0; BLOCK];
            rising[..keys].copy_from_slice(&offsets[..keys]);
            for (nth, offset) in offsets[..STREAMS * len].iter_mut().enumerate() {
                *offset = rising[(nth % STREAMS * len + nth / STREAMS) % BLOCK];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_is_read_once_and_streams_are_a_page_apart() {
        for token_bytes in [16, 128, 768, 1024] {
            for keys in 0..=BLOCK {
                let rising: Vec<usize> = (0..keys).map(|key| 64 + key * token_bytes).collect();
                let [mut dense, mut paged] = [rising.clone(), rising.clone()];
                Streams { token_bytes }.reorder(&mut dense, keys, Some(token_bytes));
                Streams { token_bytes }.reorder(&mut paged, keys, None);
                assert_eq!(dense, paged);
                if keys / STREAMS * token_bytes >= PAGE_BYTES {
                    assert!(dense[1] - dense[0] >= PAGE_BYTES);
                }
                dense.sort_unstable();
                assert_eq!(dense, rising);
            }
        }
    }
}
