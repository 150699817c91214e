//! Reads masks, and finds the tiles that they hide or leave alone.

use std::ops::{BitOr, BitXor, Range};

use bytemuck::{Pod, cast_slice};

use super::keys::Keys;
use super::sequence::Sequence;

use crate::addends;
use crate::simd::{Vector, floats_mut, vectorized};
use crate::view::View;
use crate::visibility::intersect;

/// A row whose maximum is above this gives a [`Coverage::Negligible`] tile a weight of exactly 0.
pub const ABOVE_NEGLIGIBLE: f32 = -1e30;

/// What a mask does to a tile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    /// It adds 0 throughout.
    Full,
    /// It hides every key.
    Empty,
    /// It is near f32's lowest value, as transformers writes "hidden". That is still a number, so
    /// the tile counts for rows that see nothing else.
    Negligible,
    Partial,
}

/// The coverage of `keys` for the rows of `tokens` in a KV head.
#[inline(always)]
pub fn coverage(sequence: &Sequence, head: usize, tokens: Range<usize>, keys: &Keys) -> Coverage {
    let Some(mask) = &sequence.problem.mask else { return Coverage::Full };
    // What is true of all the keys in a list's extent is true of the list.
    let (count, keys) = (keys.len(), keys.extent());
    if keys.len() > 16 * count {
        return Coverage::Partial;
    }
    let (tokens, size) = (distinct(mask, 2, tokens), mask.dtype.size());
    if tokens.is_empty() || keys.is_empty() {
        return Coverage::Empty;
    }
    let mut tile = None;
    for q_head in distinct(mask, 1, sequence.q_heads(head)) {
        let first @ [batch, _, token] = sequence.at(q_head, tokens.start);
        // Most rows repeat the one before, which is quicker to see than what they hold.
        let mut rows = (mask.strides[3] == 1).then(|| mask.rows(first, tokens.len()));
        let mut last_bytes = None;
        for token in token..token + tokens.len() {
            let row = rows.as_mut().and_then(Iterator::next);
            let bytes = row.map(|row| &row[keys.start * size..keys.end * size]);
            if bytes.is_some() && std::mem::replace(&mut last_bytes, bytes) == bytes {
                continue;
            }
            let row = row_coverage(mask, [batch, q_head, token], keys.clone());
            if row == Coverage::Partial || *tile.get_or_insert(row) != row {
                return Coverage::Partial;
            }
        }
    }
    tile.unwrap_or(Coverage::Empty)
}

/// [`coverage`], for a caller that is not itself compiled for `V`.
#[inline(always)]
pub fn coverage_in<V: Vector>(
    sequence: &Sequence,
    head: usize,
    tokens: Range<usize>,
    keys: &Keys,
) -> Coverage {
    match sequence.problem.mask {
        Some(_) => vectorized!(V, { coverage(sequence, head, tokens, keys) }),
        None => Coverage::Full,
    }
}

/// A tile's `part` of a block, less the ends that the mask keeps from all its rows, and whether the
/// mask adds anything to what is left. So a causal mask costs about what causality does.
///
/// It cuts multiples of `key_multiple`. `outweighed` says whether every row's maximum is above
/// [`ABOVE_NEGLIGIBLE`].
#[inline(never)]
pub fn shown_part(
    mut part: Range<usize>,
    key_multiple: usize,
    coverage_of: &dyn Fn(Range<usize>) -> Coverage,
    outweighed: &dyn Fn() -> bool,
) -> Option<(Range<usize>, bool)> {
    let hides =
        |coverage| coverage == Coverage::Empty || coverage == Coverage::Negligible && outweighed();
    let (mut coverage, len) = (coverage_of(part.clone()), part.len());
    if coverage == Coverage::Partial {
        for step in [64, 32, 16].into_iter().filter(|step| step % key_multiple == 0) {
            if part.len() > step && hides(coverage_of(part.end - step..part.end)) {
                part.end -= step;
            }
            if part.len() > step && hides(coverage_of(part.start..part.start + step)) {
                part.start += step;
            }
        }
    }
    if part.len() < len {
        coverage = coverage_of(part.clone());
    }
    (!hides(coverage)).then_some((part, coverage != Coverage::Full))
}

/// A sequence's keys, less those at either end that the mask keeps from every row. A ring cache
/// that is mostly hidden is then split among threads by what it shows.
pub fn visible_keys<V: Vector>(sequence: &Sequence) -> Range<usize> {
    visible_keys_by(sequence, &|token, keys| {
        coverage_in::<V>(sequence, 0, token..token + 1, &Keys::Span(keys))
    })
}

/// The [`coverage`] of some keys for one token.
type RowCoverage<'a> = &'a dyn Fn(usize, Range<usize>) -> Coverage;

fn visible_keys_by(sequence: &Sequence, coverage_of: RowCoverage) -> Range<usize> {
    // This runs on one thread, which a mask for each head would give too much to read.
    let Some(mask) = sequence.problem.mask.as_ref().filter(|mask| mask.shape[1] == 1) else {
        return sequence.keys();
    };
    let (significant, met_negligible) =
        trim(coverage_of, sequence.keys(), distinct(mask, 2, 0..sequence.tokens), true);
    // Negligible keys count for a row that sees nothing else, and take places in a dynamic mask.
    let sees_significant = |token: usize| {
        let keys = intersect(&significant, &sequence.visible.seen_by_any(token..token + 1));
        !trim(coverage_of, keys, token..token + 1, true).0.is_empty()
    };
    if !met_negligible
        || sequence.problem.dynamic_mask.is_none() && (0..sequence.tokens).all(sees_significant)
    {
        return significant;
    }
    trim(coverage_of, sequence.keys(), distinct(mask, 2, 0..sequence.tokens), false).0
}

/// Cuts from both ends of `keys` what is hidden, or `negligible_too`, for all of `tokens`. Also
/// says whether it cut anything negligible.
#[inline(never)]
fn trim(
    coverage_of: RowCoverage,
    keys: Range<usize>,
    tokens: Range<usize>,
    negligible_too: bool,
) -> (Range<usize>, bool) {
    let (mut first, mut end, mut met_negligible) = (keys.end, keys.start, false);
    // Each row is searched only outside what the rows before it have shown.
    for token in tokens.rev() {
        for from_start in [true, false] {
            let limit = if from_start { first - keys.start } else { keys.end - end.max(first) };
            let mut cut = 0;
            for step in [256, 16, 1] {
                while cut < limit {
                    let next = limit.min(cut + step);
                    let part = if from_start {
                        keys.start + cut..keys.start + next
                    } else {
                        keys.end - next..keys.end - cut
                    };
                    match coverage_of(token, part) {
                        Coverage::Empty => {}
                        Coverage::Negligible if negligible_too => met_negligible = true,
                        _ => break,
                    }
                    cut = next;
                }
            }
            if from_start {
                first = keys.start + cut
            } else if cut < limit {
                end = keys.end - cut
            }
        }
    }
    (first..end.max(first), met_negligible)
}

/// What the mask adds to a row's scores, at the start of `to`.
#[inline(always)]
pub fn addends<V: Vector>(mask: &View, at: [usize; 3], keys: &Keys, to: &mut [V]) {
    match keys {
        Keys::Span(span) => addends::span(mask, at, span.clone(), to),
        Keys::List(list) => addends::list(mask, at, list, floats_mut(to)),
    }
}

/// The first of these indices alone, if the mask is broadcast along `dim`.
#[inline(always)]
fn distinct(mask: &View, dim: usize, indices: Range<usize>) -> Range<usize> {
    if mask.strides[dim] == 0 { indices.start..indices.end.min(indices.start + 1) } else { indices }
}

#[inline(always)]
fn row_coverage(mask: &View, at: [usize; 3], keys: Range<usize>) -> Coverage {
    let value = addends::one(mask, at, keys.start);
    let coverage = match value {
        0.0 => Coverage::Full,
        f32::NEG_INFINITY => Coverage::Empty,
        ..-1e38 => Coverage::Negligible,
        _ => return Coverage::Partial,
    };
    let uniform = if mask.strides[3] == 1 {
        let bytes = mask.run([at[0], at[1], at[2], keys.start], keys.len());
        match mask.dtype.size() {
            1 => all_equal::<u8>(bytes),
            2 => all_equal::<u16>(bytes),
            _ => all_equal::<u32>(bytes),
        }
    } else {
        distinct(mask, 3, keys).all(|key| addends::one(mask, at, key) == value)
    };
    if uniform { coverage } else { Coverage::Partial }
}

/// Has no early exit, so that it vectorises.
#[inline(always)]
fn all_equal<T: Pod + PartialEq + BitOr<Output = T> + BitXor<Output = T>>(bytes: &[u8]) -> bool {
    let elements: &[T] = cast_slice(bytes);
    let mut differences = T::zeroed();
    for &element in elements {
        differences = differences | element ^ elements[0];
    }
    differences == T::zeroed()
}
