//! A validated problem in the form that the kernels take.

use super::declaration::Type;
use crate::dtype::DType;
use crate::problem::{AttentionProblem, Batch};
use crate::view::View as Checked;

#[allow(dead_code, reason = "the host needs only some of the constants")]
mod mirrored {
    use super::TensorMap;
    // Every params.h under cuda/, translated by the build.
    include!(concat!(env!("OUT_DIR"), "/params.rs"));
}
pub use mirrored::*;

const _: () = assert!(
    Q8_0 == DType::Q8_0 as i32
        && Q4_0 == DType::Q4_0 as i32
        && DType::Q8_0.block_bytes().unwrap() == Q8_BLOCK_BYTES as usize
        && DType::Q4_0.block_bytes().unwrap() == Q4_BLOCK_BYTES as usize
        && crate::dtype::BLOCK_VALUES == BLOCK_VALUES as usize
);

/// `CUtensorMap`, aligned as CUDA 13 has it. That suits the smaller alignment of CUDA 12 too.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TensorMap([u64; 16]);

impl Type {
    /// As in [`View::dtype`].
    pub fn code(self) -> i32 {
        match self {
            Self::F32 => F32,
            Self::F16 => F16,
            Self::Bf16 => BF16,
            Self::Int8 => INT8,
            Self::Fp8 => FP8,
            Self::Half => unreachable!("it stands for two types"),
        }
    }

    pub fn admits(self, dtype: i32) -> bool {
        if self == Self::Half { [F16, BF16].contains(&dtype) } else { dtype == self.code() }
    }
}

impl View {
    #[inline(never)]
    pub fn new(view: &Checked) -> Self {
        let stride = |dim| view.byte_stride(dim) as i64;
        let (batch, head, row, column) = (stride(0), stride(1), stride(2), stride(3));
        let data = view.data.addr() as u64;
        let row_bytes = view.shape[3] * view.dtype.size();
        let aligned = (data as i64 | batch | head | row | row_bytes as i64) % 16 == 0;
        Self {
            data,
            batch,
            head,
            row,
            column,
            dtype: view.dtype as i32,
            vectorizable: aligned.into(),
        }
    }

    pub fn optional(view: Option<&Checked>) -> Self {
        view.map(Self::new).unwrap_or_default()
    }

    /// A two-dimensional tensor, as `[batch, -, -, column]`.
    pub fn table(view: Option<&Checked>) -> Self {
        let view = Self::optional(view);
        Self { column: view.head, head: 0, ..view }
    }

    pub fn is_present(&self) -> bool {
        self.data != 0
    }

    /// The bytes of a block, if the type is a block format.
    pub fn block_bytes(&self) -> Option<usize> {
        DType::from_code(self.dtype)?.block_bytes()
    }

    pub fn element_size(&self) -> usize {
        match self.dtype {
            F32 => 4,
            F16 | BF16 => 2,
            _ => 1,
        }
    }
}

/// 0 stands for a cache that is not paged.
pub fn page_size(batch: &Batch) -> i32 {
    batch.page_table.map_or(0, |_| batch.page_size as i32)
}

impl Params {
    /// The casts lose nothing: validation keeps every dimension below 2^31.
    pub fn new(problem: &AttentionProblem) -> Self {
        let AttentionProblem { batch, q, k, v, .. } = problem;
        let mut params = Self {
            q: View::new(&q.values),
            k: View::new(&k.values),
            v: View::new(&v.values),
            out: View::new(&problem.out),
            batch: batch.size as i32,
            kv_heads: problem.kv_heads as i32,
            group: problem.group() as i32,
            queries: batch.tokens as i32,
            keys: problem.max_kv_len as i32,
            key_dim: problem.head_size as i32,
            value_dim: problem.value_size as i32,
            page_size: page_size(batch),
            pool_pages: batch.pages as i32,
            min_queries: 0,
            max_queries: i32::MAX,
            start_from_length: problem.start_pos.is_none().into(),
            heads_per_q_scale: q.heads_per_scale as i32,
            has_left: problem.window.left.is_some().into(),
            has_right: problem.window.right.is_some().into(),
            start_pos: problem.start_pos.unwrap_or(0),
            left: problem.window.left.unwrap_or(UNBOUNDED),
            right: problem.window.right.unwrap_or(UNBOUNDED),
            scale: problem.scale,
            softcap: problem.softcap.unwrap_or(0.0),
            ..Self::default()
        };
        let set = |field: &mut View, view: &Option<Checked>| {
            if let Some(view) = view {
                *field = View::new(view);
            }
        };
        set(&mut params.kv_lens, &problem.kv_lens);
        set(&mut params.start_positions, &problem.start_positions);
        set(&mut params.q_offsets, &batch.q_offsets);
        set(&mut params.lse, &problem.lse);
        set(&mut params.mask, &problem.mask);
        set(&mut params.q_scale, &q.scales);
        set(&mut params.q_zero, &q.zero_points);
        set(&mut params.k_scale, &k.scales);
        set(&mut params.k_zero, &k.zero_points);
        set(&mut params.v_scale, &v.scales);
        set(&mut params.v_zero, &v.zero_points);
        if batch.page_table.is_some() {
            params.page_table = View::table(batch.page_table.as_ref());
        }
        if let Some(sinks) = problem.sinks.as_ref().map(View::new) {
            params.sinks = View { batch: 0, head: sinks.batch, ..sinks };
        }
        if let Some(mask) = &problem.dynamic_mask {
            params.key_scores = View::new(&mask.scores);
        }
        if let Some(lists) = &problem.key_lists {
            params.key_lists = KeyLists {
                // Lists without places may have no address, which would read as no lists.
                indices: match lists.places() {
                    0 => View { data: params.out.data, dtype: INT32, ..View::default() },
                    _ => View::new(&lists.indices),
                },
                places: lists.places() as i32,
                rows: lists.rows as i32,
                keys: lists.keys as i32,
                heads_per_list: lists.heads_per_list as i32,
            };
        }
        if let Some(offsets) = &batch.k_offsets {
            params.pack_keys(offsets);
        }
        params
    }

    /// Lets a packed cache be read as a dense one in which a sequence starts at every row. The
    /// kernels then need only a sequence's first offset for its batch index.
    fn pack_keys(&mut self, offsets: &Checked) {
        let Self { k, v, k_scale, k_zero, v_scale, v_zero, .. } = self;
        for view in [k, v, k_scale, k_zero, v_scale, v_zero] {
            view.batch = view.row;
        }
        (self.k_offsets, self.pool_pages) = (View::new(offsets), self.keys);
    }

    /// Limits a launch to the sequences with up to this many queries.
    pub fn with_up_to(&mut self, queries: i32) -> &Self {
        (self.min_queries, self.max_queries) = (0, queries);
        self
    }

    /// Limits a launch to the sequences with more queries than this.
    pub fn with_more_than(&mut self, queries: i32) -> &Self {
        (self.min_queries, self.max_queries) = (queries + 1, i32::MAX);
        self
    }

    /// The most queries that a sequence can have in this launch.
    pub fn most_queries(&self) -> usize {
        self.queries.min(self.max_queries) as usize
    }

    /// The most rows that a sequence can have for one KV head in this launch.
    pub fn most_rows(&self) -> usize {
        self.most_queries() * self.group as usize
    }

    /// Whether V is a view of K's first channels, as in latent attention.
    pub fn value_is_in_key(&self) -> bool {
        let layout = |view: &View| (view.data, view.batch, view.head, view.row, view.dtype);
        layout(&self.k) == layout(&self.v) && self.value_dim <= self.key_dim
    }

    /// Whether the scales of an 8-bit K or V can differ between the keys of a sequence's head.
    pub fn scales_vary(&self, scales: &View) -> bool {
        scales.row != 0 || (self.page_size != 0 && scales.batch != 0)
    }

    /// Whether sequences may differ in length or position, which only the device can read.
    pub fn is_ragged(&self) -> bool {
        [&self.kv_lens, &self.start_positions, &self.q_offsets, &self.k_offsets]
            .into_iter()
            .any(View::is_present)
    }

    /// The KV heads of all sequences together.
    pub fn all_heads(&self) -> usize {
        self.batch as usize * self.kv_heads as usize
    }

    /// Of one key and its value, unless they are in block formats.
    pub fn key_bytes(&self) -> usize {
        (self.key_dim + self.value_dim) as usize * self.k.element_size()
    }

    /// The most bytes of K and V that the queries can see, for estimates of cost.
    pub fn cache_bytes(&self) -> f32 {
        self.all_heads() as f32 * self.most_keys() as f32 * self.key_bytes() as f32
    }

    /// Whether there are several sequences, and some may have more work than others.
    pub fn is_uneven(&self) -> bool {
        self.batch > 1 && self.is_ragged()
    }

    /// The most keys that the queries of one sequence can see together.
    pub fn most_keys(&self) -> usize {
        let reach = |present, bound| if present == 0 { 1 << 65 } else { i128::from(bound) };
        let (left, right) = (reach(self.has_left, self.left), reach(self.has_right, self.right));
        let (start, queries, keys) =
            (i128::from(self.start_pos), i128::from(self.queries), i128::from(self.keys));
        if self.start_from_length != 0 || self.start_positions.is_present() {
            return keys.min(left + right + queries) as usize;
        }
        let begin = (start - left).clamp(0, keys);
        ((start + right + queries).clamp(begin, keys) - begin) as usize
    }

    /// As [`Self::most_keys`], for estimates of cost: packed sequences share the cache's length.
    pub fn typical_keys(&self) -> usize {
        match self.k_offsets.is_present() {
            true => self.most_keys().min((self.keys as usize).div_ceil(self.batch as usize)),
            false => self.most_keys(),
        }
    }

    /// The most keys that the window leaves one query.
    pub fn window_keys(&self) -> usize {
        if self.has_left == 0 || self.has_right == 0 {
            return usize::MAX;
        }
        (self.left as usize).saturating_add(self.right as usize).saturating_add(1)
    }

    /// The size of the first dimension of q and out.
    pub fn query_batches(&self) -> usize {
        if self.q_offsets.is_present() { 1 } else { self.batch as usize }
    }

    /// The tiles of `tile` rows that cover one of [`Self::query_batches`]. Each packed sequence starts
    /// a new one.
    pub fn tiles(&self, rows_per_query: usize, tile: usize) -> usize {
        let rows = self.queries as usize * rows_per_query;
        if self.q_offsets.is_present() {
            rows / tile + self.batch as usize
        } else {
            rows.div_ceil(tile)
        }
    }
}
