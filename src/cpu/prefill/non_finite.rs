//! Keeps a value that is infinite or NaN from the rows of a tile that do not see its key.
//!
//! A weight of 0 times such a value is NaN. So P·V runs on a copy with zeros in their place. A
//! second product, of 1 for each visible key by a code for each such value, counts those that a row
//! sees.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::microkernels::Format;
use crate::simd::{Vector, vectorized};

/// The codes, which are exact in bf16. A block has too few keys for one's sum to reach the next.
const POSITIVE: f32 = 1.0;
const NEGATIVE: f32 = 256.0;
const NAN: f32 = 65536.0;
const _: () = assert!(super::BLOCK <= NEGATIVE as usize / 2);

const EXPONENT: u32 = f32::INFINITY.to_bits();

/// Parts packed values into the finite ones and the codes of the others, each with zeros elsewhere.
/// Returns whether there were any others.
pub fn separate<V: Vector>(
    format: Format,
    values: &[V],
    finite: &mut [V],
    codes: &mut [V],
) -> bool {
    #[inline(always)]
    fn parts(bits: u32) -> (u32, u32) {
        let code = if bits == EXPONENT {
            POSITIVE
        } else if bits == EXPONENT | 1 << 31 {
            NEGATIVE
        } else {
            NAN
        };
        if bits & EXPONENT == EXPONENT { (0, code.to_bits()) } else { (bits, 0) }
    }
    vectorized!(V, {
        let outputs =
            cast_slice_mut::<V, u32>(finite).iter_mut().zip(cast_slice_mut::<V, u32>(codes));
        let words = cast_slice::<V, u32>(values).iter().zip(outputs);
        if format.is_bf16::<V>() {
            for (&word, (finite, code)) in words {
                let (low, high) = (parts(word << 16), parts(word & 0xffff_0000));
                (*finite, *code) = (low.0 >> 16 | high.0, low.1 >> 16 | high.1);
            }
        } else {
            for (&word, (finite, code)) in words {
                (*finite, *code) = parts(word);
            }
        }
        cast_slice::<V, u32>(codes).iter().fold(0, |any, code| any | code) != 0
    })
}

/// Writes 0 for each logit of -inf and 1 for the others, as weights in `format`.
pub fn mark_visible<V: Vector>(format: Format, logits: &[V], visible: &mut [V]) {
    vectorized!(V, {
        for (pair, &[even, odd]) in logits.as_chunks().0.iter().enumerate() {
            let even = even.if_below(V::splat(f32::MIN), V::zero(), V::splat(1.0));
            let odd = odd.if_below(V::splat(f32::MIN), V::zero(), V::splat(1.0));
            if format.is_bf16::<V>() {
                visible[pair] = even.pack_bf16(odd);
            } else {
                (visible[2 * pair], visible[2 * pair + 1]) = (even, odd);
            }
        }
    })
}

/// Adds to the outputs the infinities and NaNs that the sums of codes stand for.
pub fn add_counted<V: Vector>(counts: &[V], outputs: &mut [V]) {
    vectorized!(V, {
        let [infinity, nan] = [V::splat(f32::INFINITY), V::splat(f32::NAN)];
        // f32's step at 2^31 is `NEGATIVE`, so adding that rounds the positive codes away.
        let rounder = V::splat((1u32 << 31) as f32);
        for (output, &count) in outputs.iter_mut().zip(counts) {
            let negative = ((count + rounder) - rounder).if_below(count, nan, V::zero() - infinity);
            let addend = count.if_below(
                V::splat(NEGATIVE),
                infinity,
                count.if_below(V::splat(NAN), negative, nan),
            );
            *output = count.if_below(V::splat(POSITIVE), *output, *output + addend);
        }
    })
}
