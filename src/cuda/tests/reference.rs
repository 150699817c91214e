//! One row of a case's attention, in f64 and straight from the definition.

use super::case::{Array, Arrays, Case, Input, KEEP, SOFTCAP, WINDOW_LEFT};
use crate::feature::Feature::*;
use crate::{DType, f16};

pub struct Row {
    /// In `out` and `lse`.
    pub index: [usize; 3],
    pub values: Vec<f64>,
    pub lse: f64,
}

impl Input {
    fn row(&self, [batch, head, row]: [usize; 3], dim: usize) -> impl Iterator<Item = f64> {
        let of_row = |array: &Option<Array>| array.as_ref().map(|it| it.at(&[batch, head, row]));
        let (scale, zero) = (of_row(&self.scales), of_row(&self.zero_points));
        let first = self.values.offset(&[batch, head, row]);
        (0..dim).map(move |column| {
            (self.stored(first, column) - zero.unwrap_or(0.0)) * scale.unwrap_or(1.0)
        })
    }

    /// A value of the row that starts at offset `first`.
    fn stored(&self, first: usize, column: usize) -> f64 {
        let Array { dtype, element, .. } = &self.values;
        let Some(block_bytes) = dtype.block_bytes() else { return element(first + column) };
        let byte = |index| element(first + column / 32 * block_bytes + index) as u8;
        let code = match dtype {
            DType::Q8_0 => byte(2 + column % 32) as i8,
            _ => (byte(2 + column % 16) >> (column / 16 % 2 * 4) & 15) as i8 - 8,
        };
        f64::from(code) * f16::from_le_bytes([byte(0), byte(1)]).to_f64()
    }
}

/// The keys below `length` that a row's list names, as often as it names them; without lists, all.
fn candidates(case: &Case, arrays: &Arrays, row: [usize; 3], length: usize) -> Vec<usize> {
    let Some(indices) = &arrays.key_indices else { return (0..length).collect() };
    let ([batch, head, token], (rows, keys)) = (row, case.lists.block);
    let list_head = head * case.lists.heads / (case.kv_heads * case.group);
    (0..indices.shape[3])
        .map(|place| indices.at(&[batch, list_head, token / rows, place]))
        .filter(|&block| block >= 0.0)
        .flat_map(|block| block as usize * keys..length.min((block as usize + 1) * keys))
        .collect()
}

pub fn row(case: &Case, arrays: &Arrays, sequence: usize, head: usize, query: usize) -> Row {
    let own = |array: &Option<Array>| array.as_ref().map(|it| it.at(&[sequence]) as usize);
    let index = own(&arrays.q_offsets).map_or([sequence, head, query], |at| [0, head, at + query]);
    let kv_head = head / case.group;
    let slot = |key: usize| match (&arrays.page_table, own(&arrays.k_offsets)) {
        (Some(table), _) => {
            let page = table.at(&[sequence, key / case.page_size()]);
            [page as usize, kv_head, key % case.page_size()]
        }
        (None, Some(first)) => [0, kv_head, first + key],
        (None, None) => [sequence, kv_head, key],
    };
    let length = own(&arrays.kv_lens).unwrap_or(case.slots_of(sequence));
    let start = match own(&arrays.start_positions) {
        Some(start) => start as i64,
        None if case.has(Lengths) || case.has(PackedKeys) => {
            length as i64 - case.queries_of(sequence) as i64
        }
        None => 0,
    };
    let position = start + query as i64;
    let mask = |key| arrays.mask.as_ref().map_or(0.0, |it| it.at(&[index[0], head, index[2], key]));
    let score = |key| arrays.key_scores.as_ref().map_or(0.0, |it| it.at(&[sequence, kv_head, key]));

    let mut keys: Vec<_> = (candidates(case, arrays, index, length).into_iter())
        .filter(|&key| !case.has(RightBound) || key as i64 <= position)
        .filter(|&key| !case.has(LeftBound) || (key + WINDOW_LEFT) as i64 >= position)
        .filter(|&key| mask(key) != f64::NEG_INFINITY)
        .collect();
    if case.has(TopK) {
        keys.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        keys.truncate(KEEP);
    }

    let [q, k, v] = &arrays.inputs;
    let query: Vec<_> = q.row(index, case.key_dim).collect();
    let mut values = vec![0.0; case.value_dim];
    let mut sum = arrays.sinks.as_ref().map_or(0.0, |sinks| sinks.at(&[head]).exp());
    for key in keys {
        let dot: f64 = k.row(slot(key), case.key_dim).zip(&query).map(|(k, q)| k * q).sum();
        let logit = dot * case.scale();
        let logit = if case.has(Softcap) { SOFTCAP * (logit / SOFTCAP).tanh() } else { logit };
        let weight = (logit + mask(key) + score(key)).exp();
        sum += weight;
        values.iter_mut().zip(v.row(slot(key), case.value_dim)).for_each(|(o, v)| *o += weight * v);
    }
    values.iter_mut().for_each(|value| *value /= sum.max(f64::MIN_POSITIVE));
    Row { index, values, lse: sum.ln() }
}
