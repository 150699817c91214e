//! Top-k: the dynamic mask's choice of keys, with no rows x keys table anywhere.
//!
//! When each row may see a prefix of the keys, a key is among the best from its arrival until a
//! better one pushes it out, and never again. One pass finds that moment for every key, and the
//! prefill kernel gathers those that are alive during its rows. Otherwise each row top_k alone.

use std::ops::Range;

use super::sequence::{Sequence, Task};
use crate::addends;

use crate::problem::DynamicMask;

/// The eviction of a key that is never pushed out.
pub const NEVER: u32 = u32::MAX;

pub fn ranks_len(keep: usize) -> usize {
    2 * keep + 64
}

/// For each key, the key whose arrival pushes it out: itself, if it never gets in. A row that may
/// see the keys below `end` keeps key `j` if `j < end <= evictions[j]`.
pub fn evictions(sequence: &Sequence, head: usize, ranks: &mut [u64], evictions: &mut [u32]) {
    let (mask, keys) = (dynamic_mask(sequence), sequence.keys());
    let best = &mut ranks[..mask.keep.min(keys.end)];
    for (key, slot) in best.iter_mut().enumerate() {
        *slot = rank(mask, sequence, head, key);
    }
    // A rising order is a heap with the worst on top.
    best.sort_unstable();
    evictions[keys.clone()].fill(NEVER);
    for key in best.len()..keys.end {
        let arrival = rank(mask, sequence, head, key);
        let evicted = if arrival > best[0] { replace_worst(best, arrival) } else { arrival };
        evictions[key_of(evicted) as usize] = key as u32;
    }
}

/// The keys that any of the task's rows keeps: at most `keep` and one for each further token.
pub fn kept_by_any<'a>(task: &Task, evictions: &[u32], kept: &'a mut [u32]) -> &'a [u32] {
    let (visible, tokens) = (&task.sequence.visible, task.sequence.tokens_of(&task.rows));
    let first_end = visible.seen_by_all(tokens.clone()).end;
    let mut count = 0;
    for key in visible.seen_by_any(tokens) {
        if evictions[key] as usize >= first_end.max(key + 1) {
            kept[count] = key as u32;
            count += 1;
        }
    }
    &kept[..count]
}

/// The best of `keys` for the task's rows, which share a token, a KV head and a row of the mask.
pub fn kept_by_row<'a>(
    task: &Task,
    keys: Range<usize>,
    ranks: &mut [u64],
    kept: &'a mut [u32],
) -> &'a [u32] {
    let (sequence, head) = (&task.sequence, task.heads.start);
    let (mask, at) = (dynamic_mask(sequence), sequence.row_at(head, task.rows.start));
    // Moves the best `keep` to the front, and returns the lowest of their ranks.
    let prune = |ranks: &mut [u64]| *ranks.select_nth_unstable_by(mask.keep - 1, |a, b| b.cmp(a)).1;
    let (mut count, mut threshold) = (0, 0);
    for key in keys {
        let candidate = rank(mask, sequence, head, key);
        let hidden = |view| addends::one(view, at, key) == f32::NEG_INFINITY;
        if candidate > threshold && !sequence.problem.mask.as_ref().is_some_and(hidden) {
            ranks[count] = candidate;
            count += 1;
            if count == ranks.len() {
                (threshold, count) = (prune(ranks), mask.keep);
            }
        }
    }
    if count > mask.keep {
        prune(&mut ranks[..count]);
    }
    let kept = &mut kept[..count.min(mask.keep)];
    for (key, &rank) in kept.iter_mut().zip(&*ranks) {
        *key = key_of(rank);
    }
    kept.sort_unstable();
    kept
}

fn dynamic_mask<'a>(sequence: &Sequence<'a>) -> &'a DynamicMask {
    sequence.problem.dynamic_mask.as_ref().expect("only a dynamic mask top_k")
}

/// Greater is better: the higher score, and then the earlier key. NaN is best, so that it is seen.
#[inline(always)]
fn rank(mask: &DynamicMask, sequence: &Sequence, head: usize, key: usize) -> u64 {
    let score = mask.scores.float([sequence.index, head, key]);
    let magnitude = score.abs().to_bits();
    let ordered = if score.is_sign_negative() && !score.is_nan() {
        (1 << 31) - magnitude
    } else {
        (1 << 31) + magnitude
    };
    u64::from(ordered) << 32 | u64::from(!(key as u32))
}

fn key_of(rank: u64) -> u32 {
    !(rank as u32)
}

/// Returns the top of the heap, and sifts `arrival` down in its place.
fn replace_worst(heap: &mut [u64], arrival: u64) -> u64 {
    let (worst, mut hole) = (heap[0], 0);
    while 2 * hole + 1 < heap.len() {
        let left = 2 * hole + 1;
        let child = left + usize::from(heap.get(left + 1).is_some_and(|&right| right < heap[left]));
        if arrival < heap[child] {
            break;
        }
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = arrival;
    worst
}
