//! A validated cache append.

use super::Validated;
use super::batch::{Batch, PADDING, Placement};
use super::check::{Arg, optional_view};
use super::overlap::require_apart;
use crate::dtype::DType;
use crate::error::{Result, require};
use crate::request::{Append, CacheWrite};
use crate::tensor::{Device, TensorMut};
use crate::view::View;

/// How float tokens enter a quantised cache. For an 8-bit one they are divided by a scale, rounded
/// to nearest even, and saturated at ±127 or ±448; the scales are f32, indexed as its rows are.
#[derive(Clone, Copy, Debug)]
pub enum Quantize<'a> {
    /// The scales are read.
    Fixed(View<'a>),
    /// The scales are written: the token's largest magnitude over 127 or 448. A token of zeros
    /// gets scale 0, and one that holds a NaN gets NaN.
    PerToken(View<'a>),
    /// The cache is in a block format, and is encoded as ggml does it. A block that holds a NaN gets
    /// a scale of NaN.
    Blocks,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// `[B,H,S,D]` with contiguous rows.
    pub tokens: View<'a>,
    pub cache: View<'a>,
    /// Without it, tokens and cache have one type and bytes are copied.
    pub quantize: Option<Quantize<'a>>,
}

#[derive(Debug)]
pub struct AppendProblem<'a> {
    pub batch: Batch<'a>,
    pub key: Transfer<'a>,
    /// The same shapes as `key`, but for the last dimension.
    pub value: Option<Transfer<'a>>,
    /// Applies when neither `start_positions` nor `indices` is given.
    pub start_pos: usize,
    pub start_positions: Option<View<'a>>,
    /// Indexed by the first and third dimensions of the tokens. The last duplicate wins.
    pub indices: Option<View<'a>>,
    _validated: (),
}

/// What a call names its tokens, cache, fixed scales and token scales.
type Names = [&'static str; 4];
const KEY: Names = ["key", "key_cache", "key_fixed_scales", "key_token_scales"];
const VALUE: Names = ["value", "value_cache", "value_fixed_scales", "value_token_scales"];
const ALONE: Names = ["value", "cache", "fixed_scales", "token_scales"];

impl<'a> AppendProblem<'a> {
    pub fn new(request: &'a Append, device: Device) -> Result<Validated<Self>> {
        Self::named(request, KEY, true, device)
    }

    /// For `update_cache`, which calls its one cache and its tokens by other names, and has no
    /// padding tokens.
    pub fn of_update_cache(request: &'a Append, device: Device) -> Result<Validated<Self>> {
        Self::named(request, ALONE, false, device)
    }

    fn named(
        request: &'a Append,
        key_names: Names,
        allow_padding: bool,
        device: Device,
    ) -> Result<Validated<Self>> {
        let (key, tokens, cache) = transfer(&request.key, key_names, device)?;
        let value =
            request.value.as_ref().map(|write| transfer(write, VALUE, device)).transpose()?;
        if let Some((_, value_tokens, value_cache)) = value {
            for (dim, what) in
                ["batch size", "head count", "sequence length"].into_iter().enumerate()
            {
                value_tokens.size(dim, what, tokens.view.shape[dim], tokens.name)?;
                value_cache.size(dim, what, cache.view.shape[dim], cache.name)?;
            }
        }
        let placement = Placement {
            q_offsets: request.q_offsets.as_ref(),
            k_offsets: None,
            page_table: request.page_table.as_ref(),
        };
        let batch = Batch::new(device, tokens, cache, placement)?;

        let start_pos = request.start_pos;
        let placements =
            [start_pos != 0, request.start_positions.is_some(), request.indices.is_some()];
        require!(start_pos >= 0, "start_pos is {start_pos}; expected 0 or more");
        require!(
            placements.iter().filter(|&&given| given).count() <= 1,
            "more than one of start_pos, start_positions and indices is given; expected one"
        );
        if request.start_positions.is_none() && request.indices.is_none() {
            // Packed sequences have lengths of their own, which are checked one by one.
            let count = if batch.q_offsets.is_some() { 0 } else { batch.tokens };
            require_room("start_pos", start_pos, count, batch.slots)?;
        }
        let mut problem = Self {
            batch,
            key,
            value: value.map(|(value, ..)| value),
            start_pos: start_pos as usize,
            start_positions: batch
                .per_sequence("start_positions", request.start_positions.as_ref())?,
            indices: optional_view("indices", request.indices.as_ref(), device, |arg| {
                arg.dtype(&DType::INDICES)?.shape(&[tokens.view.shape[0], batch.tokens])
            })?,
            _validated: (),
        };
        problem.write_latent_cache_once();
        problem.check_overlap(key_names)?;
        if device == Device::Host && !problem.is_empty() {
            problem.check_positions(allow_padding)?;
        }
        Ok(Validated(problem))
    }

    /// There is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.batch.size == 0 || self.transfers().all(|transfer| transfer.tokens.is_empty())
    }

    pub fn transfers(&self) -> impl Iterator<Item = &Transfer<'a>> {
        std::iter::once(&self.key).chain(&self.value)
    }

    /// Where a sequence's `nth` token goes, along the cache's first and third dimensions. `None`
    /// for a padding token. Only for a problem in host memory.
    #[inline]
    pub fn destination(&self, sequence: usize, nth: usize) -> Option<(usize, usize)> {
        let position = usize::try_from(self.position(sequence, nth)).ok()?;
        let (page, slot) = self.batch.locate(sequence, position);
        (page as i64 != PADDING).then_some((page, slot))
    }

    fn position(&self, sequence: usize, nth: usize) -> i64 {
        match (&self.indices, &self.start_positions) {
            (Some(indices), _) => {
                let (row, tokens) = self.batch.tokens_of(sequence);
                indices.integer([row, tokens.start + nth])
            }
            (None, Some(starts)) => starts.integer([sequence]) + nth as i64,
            (None, None) => (self.start_pos + nth) as i64,
        }
    }

    /// Where the value cache is a view of the key cache's first channels, leaves each channel one
    /// writer. Whatever this cannot separate is then refused as an overlap.
    fn write_latent_cache_once(&mut self) {
        let key = &mut self.key;
        let Some(value) = self.value.filter(|value| value.cache.is_start_of(&key.cache)) else {
            return;
        };
        let same_encoding = match (&key.quantize, &value.quantize) {
            (Some(Quantize::PerToken(a)), Some(Quantize::PerToken(b))) => a.is_start_of(b),
            (Some(Quantize::Fixed(a)), Some(Quantize::Fixed(b))) => a.is_start_of(b),
            (None, None) | (Some(Quantize::Blocks), Some(Quantize::Blocks)) => true,
            _ => false,
        };
        if same_encoding && value.tokens.is_start_of(&key.tokens) {
            self.value = None;
        } else if value.cache.shape[3] < key.cache.shape[3]
            && value.tokens.dtype == key.tokens.dtype
            && !matches!(key.quantize, Some(Quantize::PerToken(_)))
        {
            key.tokens = key.tokens.skip_columns(value.tokens.shape[3]);
            key.cache = key.cache.skip_columns(value.cache.shape[3]);
        }
    }

    fn check_overlap(&self, key: Names) -> Result<()> {
        let [k_tokens, k_cache, k_fixed, k_scales] = views(Some(&self.key));
        let [v_tokens, v_cache, v_fixed, v_scales] = views(self.value.as_ref());
        let outputs =
            [(key[1], k_cache), (key[3], k_scales), (VALUE[1], v_cache), (VALUE[3], v_scales)];
        let inputs = [
            (key[0], k_tokens),
            (key[2], k_fixed),
            (VALUE[0], v_tokens),
            (VALUE[2], v_fixed),
            ("start_positions", self.start_positions.as_ref()),
            ("indices", self.indices.as_ref()),
            ("q_offsets", self.batch.q_offsets.as_ref()),
            ("page_table", self.batch.page_table.as_ref()),
        ];
        require_apart(&outputs, &inputs)
    }

    fn check_positions(&self, allow_padding: bool) -> Result<()> {
        let batch = &self.batch;
        for sequence in 0..batch.size {
            let (row, tokens) = batch.tokens_of(sequence);
            if self.indices.is_some() {
                for (nth, token) in tokens.enumerate() {
                    let index = self.position(sequence, nth);
                    if allow_padding && index == PADDING {
                        continue;
                    }
                    require!(
                        (0..batch.slots as i64).contains(&index),
                        "indices[{row}, {token}] is {index}; expected an index below the cache's {} slots",
                        batch.slots
                    );
                    batch.check_pages(
                        sequence,
                        index as usize..index as usize + 1,
                        allow_padding,
                    )?;
                }
            } else if !tokens.is_empty() {
                let name = if self.start_positions.is_some() {
                    "an element of start_positions"
                } else {
                    "start_pos"
                };
                let start = self.position(sequence, 0);
                require_room(name, start, tokens.len(), batch.slots)?;
                batch.check_pages(
                    sequence,
                    start as usize..start as usize + tokens.len(),
                    allow_padding,
                )?;
            }
        }
        Ok(())
    }
}

/// Refuses `count` tokens from `start` on that don't all lie inside the cache.
pub fn require_room(name: &str, start: i64, count: usize, slots: usize) -> Result<()> {
    require!(
        start >= 0 && start as u64 + count as u64 <= slots as u64,
        "{name} is {start}, for {count} tokens; expected them all inside the cache's {slots} slots"
    );
    Ok(())
}

/// A transfer's tensors, in the order of [`Names`].
fn views<'a>(transfer: Option<&'a Transfer>) -> [Option<&'a View<'a>>; 4] {
    let Some(Transfer { tokens, cache, quantize }) = transfer else { return [None; 4] };
    match quantize {
        None | Some(Quantize::Blocks) => [Some(tokens), Some(cache), None, None],
        Some(Quantize::Fixed(scales)) => [Some(tokens), Some(cache), Some(scales), None],
        Some(Quantize::PerToken(scales)) => [Some(tokens), Some(cache), None, Some(scales)],
    }
}

fn transfer<'a>(
    write: &'a CacheWrite,
    names: Names,
    device: Device,
) -> Result<(Transfer<'a>, Arg<'a>, Arg<'a>)> {
    let [tokens_name, cache_name, fixed_name, per_token_name] = names;
    let tokens = Arg::new(tokens_name, &write.tokens, device)?.rows()?;
    let cache = Arg::new(cache_name, write.cache.described(), device)?.rows()?;
    let ([pages, heads, page_size, _], head_size) = (cache.view.shape, cache.view.head_size());
    tokens.size(1, "head count", heads, cache_name)?;
    if cache.view.dtype.is_block_format() {
        cache.head_size(tokens.view.head_size(), tokens_name)?;
    } else {
        tokens.head_size(head_size, cache_name)?;
    }

    let rows = [pages, heads, page_size, 1];
    let scales = |name, tensor| {
        optional_view(name, tensor, device, |arg| {
            arg.dtype(&[DType::F32])?.broadcast_from_left(rows)
        })
    };
    let fixed = scales(fixed_name, write.fixed_scales.as_ref())?;
    let per_token = scales(per_token_name, write.token_scales.as_ref().map(TensorMut::described))?;
    require!(
        fixed.is_none() || per_token.is_none(),
        "{fixed_name} and {per_token_name} are both given; expected one"
    );
    if let Some(shape) = per_token.map(|scales| scales.shape) {
        require!(
            shape == rows,
            "{per_token_name} has shape {shape:?}; expected {rows:?}, a scale for each cached token"
        );
    }
    let mut quantize = fixed.map(Quantize::Fixed).or(per_token.map(Quantize::PerToken));
    if quantize.is_some() {
        tokens.dtype(&DType::FLOATS)?;
        cache.dtype(&[DType::I8, DType::E4m3])?;
        require!(head_size > 0, "{cache_name} has head size 0; expected 1 or more to quantise");
    } else if cache.view.dtype.is_block_format() && DType::FLOATS.contains(&tokens.view.dtype) {
        quantize = Some(Quantize::Blocks);
    } else {
        let (given, kept) = (tokens.view.dtype, cache.view.dtype);
        require!(
            given == kept,
            "{tokens_name} has dtype {given}; expected {kept}, to match {cache_name}, unless scales quantise it"
        );
    }
    Ok((Transfer { tokens: tokens.view, cache: cache.view, quantize }, tokens, cache))
}
