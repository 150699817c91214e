//! The passes that copy tensors into scratch, in a type that the attention kernels take.

use super::params::{
    BF16, CONVERT_COLUMNS, CONVERT_KEYS, CONVERT_THREADS, CacheConversion, F16, F32, INT32, Params,
    TensorConversion, View,
};
use super::runtime::compiled::{CONVERT_CACHE, CONVERT_TENSOR, Function};
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::feature::Feature::{BlockCache, MaskOfOtherType, NarrowerCache};
use crate::feature::Features;

/// What a copy takes away, for the families that do not support it.
pub const CONVERTIBLE: Features =
    Features::NONE.with(&[MaskOfOtherType, NarrowerCache, BlockCache]);

/// Enough thread blocks to fill any chip.
const FULL_GRID: usize = 4096;
/// One long sequence among many short ones still gets this many thread blocks.
const MIN_PARTS: usize = 32;

/// A mask of this size stays in L2 from its copy until it is read.
const SMALL_MASK_BYTES: usize = 1 << 24;

/// A larger head, with its remainders, would be too large for any kernel.
const MAX_SPLIT_DIM: i32 = 256;

/// Of the [`CONVERTIBLE`] features, those that these tensors need.
pub fn features_of(params: &Params) -> Features {
    let Params { k, v, mask, out, .. } = params;
    let other_half = |view: &View| [F16, BF16].contains(&view.dtype) && view.dtype != out.dtype;
    Features::NONE
        .with_if(MaskOfOtherType, other_half(mask))
        .with_if(NarrowerCache, other_half(k) || other_half(v))
        .with_if(BlockCache, k.block_bytes().is_some() || v.block_bytes().is_some())
}

/// Whether a copy of K in the output's type would be rounded.
fn copy_rounds_keys(params: &Params) -> bool {
    params.out.dtype != F32 && params.k.dtype != params.out.dtype
}

/// The thread blocks for each of `groups` that have up to `work` blocks' worth to do.
fn parts(work: usize, groups: usize) -> usize {
    work.clamp(1, (FULL_GRID / groups.max(1)).max(MIN_PARTS))
}

/// A tensor's copy, as an offset into the scratch.
#[derive(Clone, Copy)]
pub struct TensorCopy {
    pub view: View,
    /// Without its tensors.
    pass: TensorConversion,
    shape: Shape,
}

impl TensorCopy {
    /// `packed` has the offsets and the number of packed sequences, whose rows alone are copied.
    pub fn plan(
        extent @ [batches, heads, rows, columns]: [usize; 4],
        dtype: i32,
        packed: Option<(View, usize)>,
        needs: &mut Needs,
    ) -> Result<Self> {
        let view = needs.reserve_tensor([batches, heads, rows], columns, dtype);
        let (offsets, batches) = packed.unwrap_or((View::default(), batches));
        let pieces = heads * rows * columns.div_ceil(CONVERT_COLUMNS as usize);
        let parts = parts(pieces.div_ceil(CONVERT_THREADS as usize), batches);
        let shape = Shape::new(batches * parts, CONVERT_THREADS as usize, 0)?;
        let [_, heads, rows, columns] = extent.map(|size| size as i32);
        let parts = parts as i32;
        let pass = TensorConversion { offsets, heads, rows, columns, parts, ..Default::default() };
        Ok(Self { view, pass, shape })
    }

    /// For a tensor that is indexed as Q is.
    fn of_queries(params: &Params, dim: i32, dtype: i32, needs: &mut Needs) -> Result<Self> {
        let Params { q_offsets, batch, queries, .. } = *params;
        let heads = (params.kv_heads * params.group) as usize;
        let extent = [params.query_batches(), heads, queries as usize, dim as usize];
        Self::plan(
            extent,
            dtype,
            q_offsets.is_present().then_some((q_offsets, batch as usize)),
            needs,
        )
    }

    /// Without the dimensions in which the mask is broadcast.
    fn of_mask(params: &Params, dtype: i32, needs: &mut Needs) -> Result<Self> {
        let mask = params.mask;
        let unless_broadcast = |stride, size| if stride == 0 { 1 } else { size };
        let extent = [
            unless_broadcast(mask.batch, params.query_batches()),
            unless_broadcast(mask.head, (params.kv_heads * params.group) as usize),
            unless_broadcast(mask.row, params.queries as usize),
            unless_broadcast(mask.column, params.keys as usize),
        ];
        let mut copy = Self::plan(extent, dtype, None, needs)?;
        if mask.column == 0 {
            copy.view.column = 0;
        }
        Ok(copy)
    }

    /// # Safety
    /// Both tensors have the extent that this was planned for.
    pub unsafe fn launch(&self, from: View, to: View, queue: &Queue) -> Result<()> {
        let pass = TensorConversion { from, to, ..self.pass };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(CONVERT_TENSOR, self.shape, &[arg(&pass)]) }
    }
}

/// Copies of all but the cache, for a call that runs in another type than its output's, and of a
/// mask of another 16-bit type, which becomes f32.
#[derive(Default)]
pub struct OperandCopies {
    q: Option<TensorCopy>,
    out: Option<TensorCopy>,
    mask: Option<TensorCopy>,
    key_scores: Option<TensorCopy>,
}

impl OperandCopies {
    pub fn plan(params: &Params, needs: &mut Needs) -> Result<Self> {
        let Params { q, k, mask, key_scores, .. } = *params;
        let features = features_of(params);
        let mut copies = Self::default();
        let dtype = if features.contains(NarrowerCache) && k.dtype == params.v.dtype {
            // The cache is then read in place, and by the tensor cores.
            k.dtype
        } else if features.contains(BlockCache)
            && copy_rounds_keys(params)
            && params.key_dim > MAX_SPLIT_DIM
        {
            F32
        } else {
            params.out.dtype
        };
        if dtype != params.out.dtype {
            let mut copy = |dim| TensorCopy::of_queries(params, dim, dtype, needs);
            copies.q = (q.element_size() > 1).then(|| copy(params.key_dim)).transpose()?;
            copies.out = Some(copy(params.value_dim)?);
        }
        let other_half =
            |view: &View| view.is_present() && view.element_size() == 2 && view.dtype != dtype;
        if other_half(&key_scores) {
            let extent = [params.batch, params.kv_heads, params.keys, 1].map(|size| size as usize);
            copies.key_scores = Some(TensorCopy::plan(extent, F32, None, needs)?);
        }
        if other_half(&mask) {
            copies.mask = Some(TensorCopy::of_mask(params, F32, needs)?);
        }
        Ok(copies)
    }

    /// These copies, and one of the mask with aligned rows. `None` if that would cost more than it
    /// saves, as a large mask that is read only once would.
    pub fn with_aligned_mask(&self, params: &Params, needs: &mut Needs) -> Result<Option<Self>> {
        let (mask, before) = (params.mask, needs.bytes());
        let copy = TensorCopy::of_mask(params, mask.dtype, needs)?;
        let is_shared = (mask.head == 0 && params.kv_heads * params.group > 1)
            || (mask.batch == 0 && params.query_batches() > 1);
        let pays = is_shared || needs.bytes() - before <= SMALL_MASK_BYTES;
        Ok((pays && self.mask.is_none()).then_some(Self { mask: Some(copy), ..*self }))
    }

    pub fn kernel(&self) -> Option<Function> {
        (self.out.is_some() || self.mask.is_some()).then_some(CONVERT_TENSOR)
    }

    /// Points `params` at the copies.
    pub fn substitute(&self, params: &mut Params, scratch: Scratch) {
        let Params { q, out, mask, key_scores, .. } = params;
        let copies = [&self.q, &self.out, &self.mask, &self.key_scores];
        for (view, copy) in [q, out, mask, key_scores].into_iter().zip(copies) {
            if let Some(copy) = copy {
                *view = scratch.place(copy.view);
            }
        }
    }

    /// # Safety
    /// This plan was made for `params`, and `scratch` meets its needs.
    pub unsafe fn copy_in(&self, params: &Params, queue: &Queue, scratch: Scratch) -> Result<()> {
        let Params { q, mask, key_scores, .. } = params;
        for (view, copy) in [(q, &self.q), (mask, &self.mask), (key_scores, &self.key_scores)] {
            if let Some(copy) = copy {
                // SAFETY: the caller's promise.
                unsafe { copy.launch(*view, scratch.place(copy.view), queue) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// This plan was made for a call with this output, and `scratch` meets its needs.
    pub unsafe fn copy_out(&self, out: View, queue: &Queue, scratch: Scratch) -> Result<()> {
        let Some(copy) = &self.out else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { copy.launch(scratch.place(copy.view), out, queue) }
    }
}

/// A copy of the keys in use, in the output's type.
pub struct CacheCopy {
    /// Its views hold offsets into the scratch in place of addresses, and no type if absent.
    pass: CacheConversion,
    shape: Shape,
    /// Q with each row repeated, if the pass splits the keys.
    repeated_q: Option<TensorCopy>,
}

impl CacheCopy {
    /// `None` if every family takes the cache as it is. `quantizes`: the copy is for an 8-bit
    /// precision, which takes statistics of all the valid keys, and rounds them anyway.
    pub fn plan(params: &Params, quantizes: bool, needs: &mut Needs) -> Result<Option<Self>> {
        let dtype = params.out.dtype;
        let is_foreign = |view: &View| {
            view.block_bytes().is_some() || (view.element_size() == 2 && view.dtype != dtype)
        };
        if !is_foreign(&params.k) && !is_foreign(&params.v) {
            return Ok(None);
        }
        let [batch, heads, keys, page_size, pool_pages] =
            [params.batch, params.kv_heads, params.keys, params.page_size, params.pool_pages]
                .map(|count| count as usize);
        let packed = params.k_offsets.is_present();
        // Of a pool that has more pages than the table can name, only those are copied. K and V
        // share the table, so both then have to move.
        let width = if page_size == 0 { 0 } else { keys.div_ceil(page_size) };
        let gathers = (1..pool_pages).contains(&(batch * width));
        let rows = match page_size {
            0 => [if packed { 1 } else { pool_pages }, heads, keys],
            _ => [if gathers { batch * width } else { pool_pages }, heads, page_size],
        };
        let splits_keys =
            (gathers || is_foreign(&params.k)) && copy_rounds_keys(params) && !quantizes;
        let key_dim = params.key_dim * if splits_keys { 2 } else { 1 };
        let mut copy = |view: &View, dim| {
            if !gathers && !is_foreign(view) {
                return View::default();
            }
            let copy = needs.reserve_tensor(rows, dim as usize, dtype);
            View { batch: if packed { copy.row } else { copy.batch }, ..copy }
        };
        let parts = parts(keys.div_ceil(CONVERT_KEYS as usize), batch * heads);
        let mut pass = CacheConversion {
            k: copy(&params.k, key_dim),
            v: copy(&params.v, params.value_dim),
            page_table: View::default(),
            table_width: width as i32,
            splits_keys: splits_keys.into(),
            every_key: quantizes.into(),
            parts: parts as i32,
        };
        if gathers {
            let table = needs.reserve_rows([batch, 1, 1], width * size_of::<i32>());
            pass.page_table = View { column: size_of::<i32>() as i64, dtype: INT32, ..table };
        }
        let shape = Shape::new(batch * heads * parts, CONVERT_THREADS as usize, 0)?;
        let mut repeated_q = None;
        if splits_keys {
            let mut copy = TensorCopy::of_queries(params, key_dim, params.q.dtype, needs)?;
            copy.pass.columns = params.key_dim;
            repeated_q = Some(copy);
        }
        Ok(Some(Self { pass, shape, repeated_q }))
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        self.repeated_q.iter().map(|_| CONVERT_TENSOR).chain([CONVERT_CACHE])
    }

    fn placed(&self, scratch: Scratch) -> CacheConversion {
        let CacheConversion { k, v, page_table, .. } = self.pass;
        let [k, v, page_table] =
            [k, v, page_table].map(|view| if view.dtype == 0 { view } else { scratch.place(view) });
        CacheConversion { k, v, page_table, ..self.pass }
    }

    /// `params`, pointed at the copy.
    pub fn substituted(&self, params: &Params, scratch: Scratch) -> Params {
        let (mut params, pass, absent) = (*params, self.placed(scratch), View::default());
        if pass.k.dtype != 0 {
            (params.k, params.k_scale, params.k_zero) = (pass.k, absent, absent);
        }
        if pass.v.dtype != 0 {
            (params.v, params.v_scale, params.v_zero) = (pass.v, absent, absent);
        }
        if pass.page_table.dtype != 0 {
            params.page_table = pass.page_table;
            params.pool_pages = params.batch * pass.table_width;
        }
        if let Some(copy) = &self.repeated_q {
            (params.q, params.key_dim) = (scratch.place(copy.view), 2 * params.key_dim);
        }
        params
    }

    /// Copies the keys of the sequences that `params` limits a launch to.
    ///
    /// # Safety
    /// This plan was made for `params`, and `scratch` meets its needs.
    pub unsafe fn launch(&self, params: &Params, queue: &Queue, scratch: Scratch) -> Result<()> {
        if let Some(copy) = &self.repeated_q {
            let first = scratch.place(copy.view);
            let half_row = first.column as u64 * params.key_dim as u64;
            for to in [first, View { data: first.data + half_row, ..first }] {
                // SAFETY: the caller's promise; the copy's rows are twice as long as Q's.
                unsafe { copy.launch(params.q, to, queue) }?;
            }
        }
        let pass = self.placed(scratch);
        // SAFETY: the caller's promise.
        unsafe { queue.launch(CONVERT_CACHE, self.shape, &[arg(params), arg(&pass)]) }
    }
}
