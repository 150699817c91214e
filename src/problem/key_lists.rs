//! Validated key lists: the blocks of keys that each run of rows sees.

use std::ops::Range;

use super::batch::Batch;
use super::check::Arg;
use crate::dtype::DType;
use crate::error::{Result, error, require};
use crate::request::Attention;
use crate::view::View;
use crate::visibility::{VisibleKeys, intersect};

/// The index that stands for no block.
const NO_BLOCK: i64 = -1;

#[derive(Clone, Copy, Debug)]
pub struct KeyLists<'a> {
    /// `[B, q_heads / heads_per_list, lists, places]`, int32 or int64. With `q_offsets` it is
    /// indexed as q is. It may have no places, and then no address.
    pub indices: View<'a>,
    /// The tokens that share a list. 1 with `q_offsets`.
    pub rows: usize,
    /// The keys of a block.
    pub keys: usize,
    /// The query heads that share a list: 1, the group, or all.
    pub heads_per_list: usize,
}

impl<'a> KeyLists<'a> {
    /// `out` has the shape of the rows.
    pub(super) fn new(request: &'a Attention, out: &View, kv_heads: usize) -> Result<Self> {
        let (rows, keys) = request.index_block;
        let Some(indices) = &request.key_indices else {
            return Err(error!(
                InvalidArgument,
                "index_block is ({rows}, {keys}) but there are no key_indices; expected both"
            ));
        };
        require!(
            [rows, keys].iter().all(|size| (1..1 << 31).contains(size)),
            "index_block is ({rows}, {keys}); expected sizes from 1 to 2^31 - 1"
        );
        if request.key_scores.is_some() {
            return Err(error!(
                Unsupported,
                "key_indices is given beside key_scores; expected one choice of keys"
            ));
        }
        if request.q_offsets.is_some() && rows > 1 {
            return Err(error!(
                Unsupported,
                "index_block has {rows} rows beside q_offsets; expected a list for each packed token"
            ));
        }
        let [batch, q_heads, tokens, _] = out.shape;
        let indices = Arg::new("key_indices", indices, out.device)?
            .dtype(&DType::INDICES)?
            .rank(4)?
            .size(0, "batch size", batch, "q")?
            .size(2, "list count", tokens.div_ceil(rows), "q's length and index_block")?
            .view;
        let heads = indices.shape[1];
        require!(
            [1, kv_heads, q_heads].contains(&heads),
            "key_indices has head count {heads}; expected 1, k's {kv_heads} or q's {q_heads}"
        );
        Ok(Self { indices, rows, keys, heads_per_list: (q_heads / heads.max(1)).max(1) })
    }

    /// The length of each list.
    pub fn places(&self) -> usize {
        self.indices.shape[3]
    }

    /// The keys that a place of a list names. Only for a checked list in host memory.
    pub fn block(&self, index: [usize; 4]) -> Range<usize> {
        usize::try_from(self.indices.integer(index))
            .map_or(0..0, |block| block * self.keys..(block + 1) * self.keys)
    }

    /// Checks a sequence's indices, and the pages of the visible keys that they name.
    pub(super) fn check(&self, batch: &Batch, sequence: usize, visible: VisibleKeys) -> Result<()> {
        let (outer, tokens) = batch.tokens_of(sequence);
        let blocks = batch.slots.div_ceil(self.keys) as i64;
        let has_every_page =
            batch.check_pages(sequence, visible.seen_by_any(0..tokens.len()), false).is_ok();
        for head in 0..self.indices.shape[1] {
            for first in (0..tokens.len()).step_by(self.rows) {
                let list = (tokens.start + first) / self.rows;
                if has_every_page && self.is_surely_below([outer, head, list], blocks) {
                    continue;
                }
                let seen = visible.seen_by_any(first..tokens.len().min(first + self.rows));
                for place in 0..self.places() {
                    let index = [outer, head, list, place];
                    let block = self.indices.integer(index);
                    require!(
                        (NO_BLOCK..blocks).contains(&block),
                        "key_indices{index:?} is {block}; expected -1, or an index below the cache's {blocks} blocks"
                    );
                    batch.check_pages(sequence, intersect(&self.block(index), &seen), false)?;
                }
            }
        }
        Ok(())
    }

    /// A vectorised proof that a contiguous list is in range.
    fn is_surely_below(&self, list: [usize; 3], blocks: i64) -> bool {
        if self.indices.strides[3] != 1 {
            return false;
        }
        // Either term is negative for an index that is out of range.
        let (row, last) = (self.indices.row(list), blocks - 1);
        if self.indices.dtype == DType::I32 {
            let signs = |x: &i32| x.wrapping_add(1) | (last as i32).wrapping_sub(*x);
            bytemuck::cast_slice(row).iter().fold(0, |all, x| all | signs(x)) >= 0
        } else {
            let signs = |x: &i64| x.wrapping_add(1) | last.wrapping_sub(*x);
            bytemuck::cast_slice(row).iter().fold(0, |all, x| all | signs(x)) >= 0
        }
    }
}
