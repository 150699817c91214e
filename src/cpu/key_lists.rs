//! Key lists: cuts a task into the rows that share a list, and gathers the keys that it names.
//!
//! A list's *entries* are the keys of its blocks, in its order, whether or not they exist. The
//! schedule splits those as it would a sequence's keys, so it never reads a list.

use std::ops::Range;

use super::keys::Keys;
use super::sequence::{Sequence, Task};
use crate::problem::{AttentionProblem, KeyLists};
use crate::visibility::intersect;

/// The entries of each list, if the problem has lists.
pub fn entries(problem: &AttentionProblem) -> Option<usize> {
    let lists = problem.key_lists.as_ref()?;
    Some(lists.places().saturating_mul(entries_per_block(problem, lists)))
}

fn entries_per_block(problem: &AttentionProblem, lists: &KeyLists) -> usize {
    lists.keys.min(problem.batch.slots)
}

/// How many lists each token has in one KV head.
fn lists_per_group(problem: &AttentionProblem, lists: &KeyLists) -> usize {
    if lists.heads_per_list == 1 { problem.group().max(1) } else { 1 }
}

/// How many of a sequence's `rows` see the same keys at most: without lists, all.
#[inline]
pub fn rows_per_list(problem: &AttentionProblem, rows: usize) -> usize {
    problem.key_lists.as_ref().map_or(rows, |lists| {
        rows.min(lists.rows * problem.group()) / lists_per_group(problem, lists)
    })
}

/// The rows that a task needs for one part of each of its lists, if the problem has lists.
pub fn rows_per_task(problem: &AttentionProblem, rows: usize, part_rows: usize) -> Option<usize> {
    let lists = problem.key_lists.as_ref()?;
    Some(rows_per_list(problem, rows).clamp(1, part_rows) * lists_per_group(problem, lists))
}

/// Calls `attend` with each part that starts in the rows of `task`, and with its keys. A *part* is
/// up to `part_rows` rows of one list. `room` holds the task's entries.
pub fn for_each_part(
    task: &Task,
    lists: &KeyLists,
    part_rows: usize,
    room: &mut [u32],
    attend: &mut dyn FnMut(&Task, Keys),
) {
    let count = lists_per_group(task.sequence.problem, lists);
    let starts = task.rows.start.div_ceil(count)..task.rows.end.div_ceil(count);
    for member in 0..count {
        let sequence = if count > 1 { task.sequence.of_member(member) } else { task.sequence };
        let list_rows = lists.rows * sequence.group;
        for list in starts.start / list_rows..starts.end.div_ceil(list_rows) {
            let rows = list * list_rows..sequence.rows().min((list + 1) * list_rows);
            for first in rows.clone().step_by(part_rows).filter(|first| starts.contains(first)) {
                let rows = first..rows.end.min(first + part_rows);
                attend_part(Task { sequence, rows, ..task.clone() }, lists, room, attend);
            }
        }
    }
}

fn attend_part(
    part: Task,
    lists: &KeyLists,
    room: &mut [u32],
    attend: &mut dyn FnMut(&Task, Keys),
) {
    let (sequence, tokens) = (&part.sequence, part.sequence.tokens_of(&part.rows));
    let keys = gather(&part, lists, room);
    let by_all = sequence.visible.seen_by_all(tokens.clone());
    // Decode takes every key of a list as seen by all its rows.
    if part.method.prefill || tokens.len() == 1 || keys.lie_in(&by_all) {
        return attend(&part, keys);
    }
    for token in tokens {
        let rows = intersect(&part.rows, &(token * sequence.group..(token + 1) * sequence.group));
        let part = Task { rows, ..part.clone() };
        attend(&part, gather(&part, lists, room));
    }
}

/// A row's list, as the first three indices of `lists.indices`.
fn list_of(sequence: &Sequence, lists: &KeyLists, head: usize, row: usize) -> [usize; 3] {
    let [batch, q_head, token] = sequence.row_at(head, row);
    [batch, q_head / lists.heads_per_list, token / lists.rows]
}

/// The positions of those of a part's entries that any of its rows sees.
fn gather<'a>(part: &Task, lists: &KeyLists, room: &'a mut [u32]) -> Keys<'a> {
    let Task { sequence, keys: entries, .. } = part;
    let [batch, head, list] = list_of(sequence, lists, part.heads.start, part.rows.start);
    let seen = sequence.visible.seen_by_any(sequence.tokens_of(&part.rows));
    let (len, mut count) = (entries_per_block(sequence.problem, lists), 0);
    if len <= 1 {
        // Without a branch, which scattered holes would mispredict. -1 wraps to no position.
        for place in entries.clone() {
            let key = lists.indices.integer([batch, head, list, place]) as usize;
            room[count] = key as u32;
            count += usize::from(key.wrapping_sub(seen.start) < seen.len());
        }
        return Keys::List(&room[..count]);
    }
    for place in entries.start / len..entries.end.div_ceil(len) {
        let block = lists.block([batch, head, list, place]);
        let own = intersect(entries, &(place * len..(place + 1) * len));
        let own = block.start + own.start - place * len..block.start + own.end - place * len;
        let keys = intersect(&intersect(&own, &block), &seen);
        for (position, key) in room[count..][..keys.len()].iter_mut().zip(keys.start as u32..) {
            *position = key;
        }
        count += keys.len();
    }
    Keys::List(&room[..count])
}

/// The `nth` of `count` samples of the keys that a KV head's lists name: some visible keys of one
/// block, or none. The samples are spread over the lists, their places and a block.
pub fn sample(
    sequence: &Sequence,
    lists: &KeyLists,
    head: usize,
    nth: usize,
    count: usize,
) -> Range<usize> {
    let row = sequence.rows() * (2 * nth + 1) / (2 * count);
    let [batch, head, list] = list_of(sequence, lists, head, row);
    let seen = sequence.visible.seen_by_any(sequence.tokens_of(&(row..row + 1)));
    let places = lists.places();
    let mut blocks = (nth..nth + places)
        .map(|place| intersect(&lists.block([batch, head, list, place % places]), &seen));
    let keys = blocks.find(|keys| !keys.is_empty()).unwrap_or_default();
    keys.start + keys.len() * nth / count..keys.end
}
