//! Top-k where each row's candidates extend the previous row's, as under causality and padding.
//!
//! A key is then among the best from its arrival until a better one pushes it out, and never again.
//! One pass with a heap finds that moment for every key.

use super::{dynamic_mask, key_of, rank};
use crate::addends;
use crate::cpu::sequence::{Sequence, Task};

/// The eviction of a key that is never pushed out.
pub const NEVER: u32 = u32::MAX;

/// For each key, the key whose arrival pushes it out: itself, if it never gets in. A row that may
/// see the keys below `end` keeps key `j` if `j < end <= evictions[j]`.
pub fn find(sequence: &Sequence, head: usize, ranks: &mut [u64], evictions: &mut [u32]) {
    let (mask, keys) = (dynamic_mask(sequence), sequence.keys());
    let at = sequence.row_at(head, 0);
    let hidden = |key| {
        sequence
            .problem
            .mask
            .as_ref()
            .is_some_and(|view| addends::one(view, at, key) == f32::NEG_INFINITY)
    };
    for key in keys.clone() {
        evictions[key] = if hidden(key) { key as u32 } else { NEVER };
    }
    let (mut count, mut rest) = (0, keys.clone());
    while count < mask.keep
        && let Some(key) = rest.next()
    {
        if evictions[key] == NEVER {
            ranks[count] = rank(mask, sequence, head, key);
            count += 1;
        }
    }
    // A rising order is a heap with the worst on top.
    let best = &mut ranks[..count];
    best.sort_unstable();
    for key in rest {
        if evictions[key] != NEVER {
            continue;
        }
        let arrival = rank(mask, sequence, head, key);
        let evicted = if arrival > best[0] { replace_worst(best, arrival) } else { arrival };
        evictions[key_of(evicted) as usize] = key as u32;
    }
}

/// The keys that any of the task's rows keeps: at most `keep` and one for each further token.
#[inline(never)]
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
