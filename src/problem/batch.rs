//! Where each sequence's tokens and cache slots are, for attention and appends alike.

use std::ops::Range;

use super::check::{Arg, DIMENSION_LIMIT, optional_view};
use crate::dtype::DType;
use crate::error::{Result, require};
use crate::tensor::{Device, Tensor};
use crate::view::View;

#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub device: Device,
    /// The number of sequences.
    pub size: usize,
    /// Tokens of each sequence or, with `q_offsets`, of all sequences together.
    pub tokens: usize,
    /// `[size + 1]`. With it, token tensors have a batch size of 1.
    pub q_offsets: Option<View<'a>>,
    /// `[size + 1]`. With it, a cache has a batch size of 1, and each sequence owns a run of it.
    pub k_offsets: Option<View<'a>>,
    /// `[size, pages per sequence]`. With it, a cache's first dimension counts pages.
    pub page_table: Option<View<'a>>,
    /// The cache's first dimension.
    pub pages: usize,
    /// The cache's third dimension.
    pub page_size: usize,
    /// The positions that a sequence's cache has room for; with `k_offsets`, all sequences'.
    pub slots: usize,
}

/// The tensors that say where each sequence's tokens and keys are, before they are checked.
pub struct Placement<'a> {
    pub q_offsets: Option<&'a Tensor<'a>>,
    pub k_offsets: Option<&'a Tensor<'a>>,
    pub page_table: Option<&'a Tensor<'a>>,
}

/// An index or a page that marks a padding token, which an append skips.
pub const PADDING: i64 = -1;

impl<'a> Batch<'a> {
    pub(super) fn new(
        device: Device,
        tokens: Arg,
        cache: Arg,
        Placement { q_offsets, k_offsets, page_table }: Placement<'a>,
    ) -> Result<Self> {
        let q_offsets = optional_view("q_offsets", q_offsets, device, |arg| {
            arg.dtype(&DType::INDICES)?.rank(1)
        })?;
        let (size, source) = match q_offsets {
            Some(offsets) => {
                require!(
                    offsets.shape[0] > 0,
                    "q_offsets is empty; expected batch size + 1 offsets"
                );
                tokens.size(0, "batch size", 1, "the packing that q_offsets describes")?;
                (offsets.shape[0] - 1, "q_offsets")
            }
            None => (tokens.view.shape[0], tokens.name),
        };
        let page_table = optional_view("page_table", page_table, device, |arg| {
            arg.dtype(&DType::INDICES)?.rank(2)?.size(0, "batch size", size, source)
        })?;
        let k_offsets = optional_view("k_offsets", k_offsets, device, |arg| {
            arg.dtype(&DType::INDICES)?.shape(&[size + 1])
        })?;
        if k_offsets.is_some() {
            require!(
                page_table.is_none(),
                "k_offsets and page_table are both given; expected at most one"
            );
            cache.size(0, "batch size", 1, "the packing that k_offsets describes")?;
        } else if page_table.is_none() {
            cache.size(0, "batch size", size, source)?;
        }
        let [pages, _, page_size, _] = cache.view.shape;
        let slots = page_size.saturating_mul(page_table.map_or(1, |table| table.shape[1]));
        require!(
            slots < DIMENSION_LIMIT,
            "page_table spans {slots} slots a sequence; expected fewer than 2^31"
        );
        let tokens = tokens.view.shape[2];
        let batch = Self {
            device,
            size,
            tokens,
            q_offsets,
            k_offsets,
            page_table,
            pages,
            page_size,
            slots,
        };
        batch.check_offsets("q_offsets", q_offsets.as_ref(), tokens)?;
        batch.check_offsets("k_offsets", k_offsets.as_ref(), slots)?;
        Ok(batch)
    }

    /// An optional int32 or int64 `[size]`.
    pub(super) fn per_sequence(
        &self,
        name: &'static str,
        tensor: Option<&Tensor<'a>>,
    ) -> Result<Option<View<'a>>> {
        optional_view(name, tensor, self.device, |arg| {
            arg.dtype(&DType::INDICES)?.shape(&[self.size])
        })
    }

    /// A sequence's index along the first dimension of token tensors, and its range along the third.
    pub fn tokens_of(&self, sequence: usize) -> (usize, Range<usize>) {
        match &self.q_offsets {
            Some(offsets) => (0, packed(offsets, sequence)),
            None => (sequence, 0..self.tokens),
        }
    }

    /// The slots that a sequence owns: with `k_offsets` its run of the packed cache, else all.
    #[inline]
    pub fn slots_of(&self, sequence: usize) -> Range<usize> {
        self.k_offsets.as_ref().map_or(0..self.slots, |offsets| packed(offsets, sequence))
    }

    /// The indices, along a cache's first and third dimensions, of a position of a sequence.
    #[inline]
    pub fn locate(&self, sequence: usize, position: usize) -> (usize, usize) {
        match &self.page_table {
            Some(table) => (
                table.integer([sequence, position / self.page_size]) as usize,
                position % self.page_size,
            ),
            None if self.k_offsets.is_some() => (0, self.slots_of(sequence).start + position),
            None => (sequence, position),
        }
    }

    /// Checks the pages that hold these positions. The table's other elements may hold anything.
    pub(super) fn check_pages(
        &self,
        sequence: usize,
        positions: Range<usize>,
        allow_padding: bool,
    ) -> Result<()> {
        let Some(table) = self.page_table.as_ref().filter(|_| !positions.is_empty()) else {
            return Ok(());
        };
        for i in positions.start / self.page_size..positions.end.div_ceil(self.page_size) {
            let page = table.integer([sequence, i]);
            require!(
                (0..self.pages as i64).contains(&page) || allow_padding && page == PADDING,
                "page_table[{sequence}, {i}] is {page}; expected an index below the cache's {} pages",
                self.pages
            );
        }
        Ok(())
    }

    fn check_offsets(&self, name: &str, offsets: Option<&View>, tokens: usize) -> Result<()> {
        let Some(offsets) = offsets.filter(|_| self.device == Device::Host) else {
            return Ok(());
        };
        let mut previous = 0;
        for i in 0..=self.size {
            let offset = offsets.integer([i]);
            require!(
                (previous..=tokens as i64).contains(&offset),
                "{name}[{i}] is {offset}; expected {previous} to {tokens}, the number of packed tokens"
            );
            previous = offset;
        }
        Ok(())
    }
}

fn packed(offsets: &View, sequence: usize) -> Range<usize> {
    offsets.integer([sequence]) as usize..offsets.integer([sequence + 1]) as usize
}
