//! The pre-passes that tell the attention kernels which keys to leave out: the dynamic mask's
//! top-k, and the mask summary.

use super::params::{
    Divisor, MASK_BLOCK, MAX_LIST_QUERIES, MaskSummary, Params, SUMMARY_THREADS, TOP_K_THREADS,
    TopK, View,
};
use super::runtime::compiled::{Function, SUMMARIZE_MASK, TOPK_LISTS, TOPK_THRESHOLDS};
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;

/// Every row tile lies within a run of this many queries.
const MIN_LIST_QUERIES: usize = 128;
/// Below this many (row, key) pairs or keys, skipping tiles saves less than a launch costs.
const SUMMARY_MIN_PAIRS: usize = 1 << 20;
const SUMMARY_MIN_KEYS: usize = 256;
/// About as many of the summary's thread blocks as a large chip runs at once.
const SUMMARY_WAVE: usize = 1024;

/// Its views hold offsets into the scratch in place of addresses.
#[derive(Default)]
pub struct Prepass {
    select: Option<Select>,
    summary: Option<Summary>,
    /// The summary is to be made whatever the call's size, and to pack the mask into bits.
    pub packs_bits: bool,
}

struct Select {
    kernel: Function,
    shape: Shape,
    topk: TopK,
}

struct Summary {
    shape: Shape,
    blocks: View,
    bits: Option<View>,
    /// Without its addresses.
    argument: MaskSummary,
}

impl Prepass {
    /// Plans the dynamic mask's top-k, unless every key is kept.
    pub fn select(&mut self, params: &Params, keep: usize, needs: &mut Needs) -> Result<()> {
        if keep >= params.most_keys().min(params.window_keys()) {
            return Ok(());
        }
        let Params { mask, group, kv_heads, .. } = *params;
        // Rows can share a key list only if they share the mask.
        let has_lists = mask.head == 0 && (mask.row == 0 || params.queries == 1);
        let heads_per_threshold = if mask.head == 0 { group } else { 1 };
        let heads = (kv_heads * group / heads_per_threshold) as usize;
        let thresholds =
            needs.reserve_rows([params.query_batches(), heads, params.queries as usize], 8);
        let mut topk =
            TopK { thresholds, heads_per_threshold, keep: keep as i32, ..TopK::default() };

        // A longer run of queries needs fewer lists, but adds more keys to each of its tiles.
        let run = if has_lists {
            (keep / 32)
                .next_multiple_of(MIN_LIST_QUERIES)
                .clamp(MIN_LIST_QUERIES, MAX_LIST_QUERIES as usize)
        } else {
            1
        };
        let runs = params.query_batches() * params.tiles(1, run);
        if has_lists {
            let list_size = keep + if params.has_left == 0 { 0 } else { run };
            topk.lists = needs.reserve_rows([runs, heads, 1], list_size * size_of::<i32>());
            topk.list_queries = run as i32;
            if !params.q_offsets.is_present() {
                topk.lists_per_sequence = params.tiles(1, run) as i32;
            }
        }
        let kernel = if has_lists { TOPK_LISTS } else { TOPK_THRESHOLDS };
        let shape = Shape::new(runs * heads, TOP_K_THREADS as usize, 0)?;
        self.select = Some(Select { kernel, shape, topk });
        Ok(())
    }

    /// Plans the summary of the mask, if there is one and the call is large enough.
    pub fn summarize(&mut self, params: &Params, needs: &mut Needs) -> Result<()> {
        let packs_bits = self.packs_bits;
        let Params { mask, queries, keys, .. } = *params;
        let (queries, keys, block) = (queries as usize, keys as usize, MASK_BLOCK as usize);
        let heads = params.kv_heads as usize * params.group as usize;
        let pairs = (params.query_batches() * heads * queries).saturating_mul(keys);
        // Beside key lists the mask is gathered with the keys.
        let gathered = self.lists() || params.has_key_lists();
        let is_small = keys < SUMMARY_MIN_KEYS || pairs < SUMMARY_MIN_PAIRS;
        if !packs_bits && (gathered || mask.column == 0 || is_small) {
            return Ok(());
        }
        let unless_broadcast = |stride, size| if stride == 0 { 1 } else { size };
        let lines = [
            unless_broadcast(mask.batch, params.query_batches()),
            unless_broadcast(mask.head, heads),
            unless_broadcast(mask.row, queries.div_ceil(block)),
        ];
        let columns = keys.div_ceil(block);
        let blocks = lines.iter().product::<usize>() * columns;
        let threads = SUMMARY_THREADS as usize;
        let span = if packs_bits { 1 } else { (blocks / SUMMARY_WAVE).clamp(1, threads / 32) };
        // The kernel numbers the mask's blocks as a grid numbers its own.
        Shape::new(blocks, threads, 0)?;
        self.summary = Some(Summary {
            shape: Shape::new(blocks.div_ceil(span), threads, 0)?,
            blocks: needs.reserve_rows(lines, columns),
            bits: packs_bits.then(|| {
                let rows = [lines[0], lines[1], unless_broadcast(mask.row, queries)];
                needs.reserve_rows(rows, columns * block / 8)
            }),
            argument: MaskSummary {
                heads: Divisor::new(lines[1]),
                rows: Divisor::new(lines[2]),
                columns: Divisor::new(columns),
                blocks: blocks as i32,
                span: span as i32,
                ..MaskSummary::default()
            },
        });
        Ok(())
    }

    pub fn selects(&self) -> bool {
        self.select.is_some()
    }

    /// Whether the top-k pre-pass also lists the keys that are worth gathering.
    pub fn lists(&self) -> bool {
        self.select.as_ref().is_some_and(|select| select.topk.list_queries > 0)
    }

    /// Empty unless keys are selected.
    pub fn topk(&self, scratch: Scratch) -> TopK {
        self.select.as_ref().map_or_else(TopK::default, |select| select.placed(scratch))
    }

    /// The most keys that a row tile visits.
    pub fn most_keys(&self, params: &Params) -> usize {
        match &self.select {
            Some(Select { topk: TopK { keep, list_queries: run @ 1.., .. }, .. }) => {
                let edges = 1 + usize::from(params.has_left != 0);
                let edge_keys = *run.min(&params.queries) as usize - 1;
                params.most_keys().min(*keep as usize + edges * edge_keys)
            }
            _ => params.most_keys(),
        }
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        self.select
            .iter()
            .map(|select| select.kernel)
            .chain(self.summary.iter().map(|_| SUMMARIZE_MASK))
    }

    /// Absent unless a summary is made.
    pub fn mask_blocks(&self, scratch: Scratch) -> View {
        self.summary.as_ref().map_or_else(View::default, |summary| scratch.place(summary.blocks))
    }

    /// Absent unless the summary packs bits.
    pub fn mask_bits(&self, scratch: Scratch) -> View {
        let bits = self.summary.as_ref().and_then(|summary| summary.bits);
        bits.map_or_else(View::default, |bits| scratch.place(bits))
    }

    /// # Safety
    /// This plan was made for `params`, and `scratch` meets its needs.
    pub unsafe fn launch(&self, params: &Params, queue: &Queue, scratch: Scratch) -> Result<()> {
        if let Some(select) = &self.select {
            // SAFETY: the caller's promise.
            unsafe {
                queue.launch(
                    select.kernel,
                    select.shape,
                    &[arg(params), arg(&select.placed(scratch))],
                )
            }?;
        }
        if let Some(Summary { shape, blocks, argument, .. }) = &self.summary {
            let (flags, bits) = (scratch.place(*blocks).data, self.mask_bits(scratch));
            let summary = MaskSummary { flags, bits, ..*argument };
            // SAFETY: the caller's promise.
            unsafe { queue.launch(SUMMARIZE_MASK, *shape, &[arg(params), arg(&summary)]) }?;
        }
        Ok(())
    }
}

impl Select {
    fn placed(&self, scratch: Scratch) -> TopK {
        let TopK { thresholds, lists, list_queries, .. } = self.topk;
        let lists = if list_queries > 0 { scratch.place(lists) } else { lists };
        TopK { thresholds: scratch.place(thresholds), lists, ..self.topk }
    }
}
