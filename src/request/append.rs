//! A request to write new tokens into caches.

use std::marker::PhantomData;

use super::{InUse, Operand, builders};
use crate::tensor::{Tensor, TensorMut};

/// New tokens, and the cache that takes them.
#[derive(Debug)]
#[non_exhaustive]
pub struct CacheWrite<'a> {
    /// `[B,H,S,D]`: the cache's type, or a float type to be quantised.
    pub tokens: Tensor<'a>,
    /// `[B,H,slots,D]`, or `[pages,H,page size,D]` with a page table.
    pub cache: TensorMut<'a>,
    /// To quantise with given scales: f32, broadcast against the cache's first three dimensions.
    pub fixed_scales: Option<Tensor<'a>>,
    /// To quantise each token by its largest magnitude: f32, the cache's first three dimensions.
    /// Receives the scales.
    pub token_scales: Option<TensorMut<'a>>,
}

impl<'a> CacheWrite<'a> {
    /// A plain copy.
    pub fn new(tokens: Tensor<'a>, cache: TensorMut<'a>) -> Self {
        Self { tokens, cache, fixed_scales: None, token_scales: None }
    }

    builders!(fixed_scales: Tensor<'a>, token_scales: TensorMut<'a>);

    /// The cache as attention reads it.
    fn operand(&self) -> Operand<'_> {
        let token_scales = self.token_scales.as_ref().map(|scales| *scales.described());
        Operand { scales: token_scales.or(self.fixed_scales), ..(*self.cache.described()).into() }
    }
}

/// Writes new tokens into one cache, or into a K and a V cache at once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Append<'a> {
    /// The first cache.
    pub key: CacheWrite<'a>,
    /// A second cache, written at the same positions.
    pub value: Option<CacheWrite<'a>>,
    /// The position of token 0.
    pub start_pos: i64,
    /// `[B]`: a `start_pos` for each sequence.
    pub start_positions: Option<Tensor<'a>>,
    /// `[B,S]`: a position for each token, or -1 to skip it. Of two tokens with one position, the
    /// later stays.
    pub indices: Option<Tensor<'a>>,
    /// See [`Attention::q_offsets`](field@super::Attention::q_offsets).
    pub q_offsets: Option<Tensor<'a>>,
    /// See [`Attention::page_table`](field@super::Attention::page_table). A token whose page is -1
    /// is skipped.
    pub page_table: Option<Tensor<'a>>,
    pub(crate) in_use: InUse,
}

impl<'a> Append<'a> {
    /// An append at position 0.
    pub fn new(key: CacheWrite<'a>, value: Option<CacheWrite<'a>>) -> Self {
        Self {
            key,
            value,
            start_pos: 0,
            start_positions: None,
            indices: None,
            q_offsets: None,
            page_table: None,
            in_use: InUse::default(),
        }
    }

    builders! {
        start_pos: i64,
        start_positions: Tensor<'a>,
        indices: Tensor<'a>,
        q_offsets: Tensor<'a>,
        page_table: Tensor<'a>,
    }

    /// These alias the outputs, so they must not be read while the append runs.
    pub(crate) fn caches<'c, 'outer: 'c>(&'c self) -> Caches<'c, 'outer> {
        let (k, v) = (self.key.operand(), self.value.as_ref().unwrap_or(&self.key).operand());
        Caches { k, v, outer: PhantomData }
    }
}

/// The caches of an [`Append`], with their scales, as
/// [`Context::append_and_attend`](crate::Context::append_and_attend) lends them for `'c`.
#[derive(Clone, Copy, Debug)]
pub struct Caches<'c, 'outer> {
    /// The first cache.
    pub k: Operand<'c>,
    /// The second cache, or the first if there is only one.
    pub v: Operand<'c>,
    /// Tells the compiler that whatever the caller has borrowed outlives `'c`.
    outer: PhantomData<&'c &'outer ()>,
}
