//! Top-k for one row of decode.

use std::ops::Range;

use super::{dynamic_mask, key_of, rank};
use crate::addends;
use crate::cpu::sequence::Task;

/// The best of `keys` for the task's rows, which share a token, a KV head and a row of the mask.
pub fn kept<'a>(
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
