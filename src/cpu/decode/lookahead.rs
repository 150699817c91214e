//! What the products on long rows prefetch: the rows that are read half a block later.

use super::BLOCK;
use super::offsets::{KvBlock, Side};
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::long_rows::SUM_KEYS;
use crate::simd::prefetch::{LINE, RowGroup};

/// The most groups that a product prefetches.
pub const MAX_GROUPS: usize = (BLOCK + SUM_KEYS) / 4;

/// Lists in `room` the rows for one side of a block of one head.
#[inline(never)]
pub fn rows_after<'a>(side: Side, block: &KvBlock, room: &'a mut [RowGroup]) -> &'a [RowGroup] {
    let problem = block.sequence.problem;
    let (k, v) = (&problem.k.values, &problem.v.values);
    let own_values = |keys| if problem.value_is_in_key() { 0..0 } else { keys };
    // A worker's next task is most often the next split.
    let keys = match &block.keys {
        Keys::Span(span) => Keys::Span(span.start..block.sequence.keys().end),
        list => list.clone(),
    };
    let len = block.keys.len().min(BLOCK);
    let first_key = if block.cold { 4 } else { SUM_KEYS };
    let parts = match side {
        Side::Keys => [(k, first_key.min(len)..len), (v, own_values(0..SUM_KEYS.min(len)))],
        Side::Values => [(v, own_values(SUM_KEYS.min(len)..len)), (k, len..len + SUM_KEYS)],
    };
    let mut groups = 0;
    for (cache, numbers) in parts {
        let keys = keys.part(numbers);
        keys.for_each(block.sequence, cache, block.heads.start, |nth, _, row| {
            let (group, start) = (&mut room[groups + nth / 4], row.as_ptr().addr());
            group.starts[nth % 4..].fill(start & !(LINE - 1));
            group.bytes = row.len() + start % LINE;
        });
        groups += keys.len().div_ceil(4);
    }
    &room[..groups]
}
