//! Attention and its gradients in f64, a row at a time, sharing nothing with the library.

use custom_sdpa::Dropout;

use super::case::{Inputs, Packing, Results};

/// A key that a row keeps: its rows of the cache and of the mask, and how its logit came about.
struct Seen {
    key: usize,
    slot: usize,
    in_mask: usize,
    slope: f64,
    logit: f64,
}

impl Inputs {
    /// Packed rows of the output that no sequence owns are NaN, as [`Inputs::run`] leaves them.
    pub fn reference(&self) -> Results {
        let case = &self.case;
        let zeros = |len: usize, is_given: bool| vec![0.0; if is_given { len } else { 0 }];
        let mut results = [
            vec![f64::NAN; self.grad_out.exact.len()],
            zeros(self.q.exact.len(), true),
            zeros(self.k.exact.len(), true),
            zeros(self.v.exact.len(), true),
            zeros(self.mask.len(), case.mask.is_some()),
            zeros(self.sinks.len(), case.sinks),
            zeros(self.key_scores.len(), case.keep.is_some()),
        ];
        for sequence in 0..case.batch {
            let (batch, tokens) = match case.packing {
                Packing::Padded => (sequence, 0..case.tokens as i32),
                _ => (0, self.q_offsets[sequence]..self.q_offsets[sequence + 1]),
            };
            for (head, token) in
                (0..self.q_shape[1]).flat_map(|h| tokens.clone().map(move |t| (h, t)))
            {
                let (at, position) =
                    ([batch, head, token as usize], self.kv_lens[sequence] + token - tokens.end);
                self.add_row(at, &self.seen_by(sequence, at, position.into()), &mut results);
            }
        }
        results
    }

    fn row_of(&self, [batch, head, token]: [usize; 3]) -> usize {
        (batch * self.q_shape[1] + head) * self.q_shape[2] + token
    }

    fn seen_by(&self, sequence: usize, at: [usize; 3], position: i64) -> Vec<Seen> {
        let (case, [_, kv_heads, slots]) = (&self.case, self.k_shape);
        let first = match case.packing {
            Packing::Both => at[1] / case.group * slots + self.k_offsets[sequence] as usize,
            _ => (sequence * kv_heads + at[1] / case.group) * slots,
        };
        let query = &self.q.exact[self.row_of(at) * case.head_size..][..case.head_size];
        let bias = |slot: usize| case.keep.map_or(0.0, |_| f64::from(self.key_scores[slot]));
        let see = |key: usize| {
            let index = [at[0], at[1], at[2], key].into_iter().zip(self.mask_shape);
            let in_mask = index.fold(0, |flat, (i, size)| flat * size + i % size);
            let addend = case.mask.map_or(0.0, |_| f64::from(self.mask[in_mask]));
            let score = case.scale * dot(query, &self.k.exact[(first + key) * case.head_size..]);
            let (score, slope) = case.softcap.map_or((score, 1.0), |cap| {
                (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2))
            });
            let (slot, logit) = (first + key, score + bias(first + key) + addend);
            (addend != f64::NEG_INFINITY).then_some(Seen { key, slot, in_mask, slope, logit })
        };
        let mut seen: Vec<Seen> = (0..self.kv_lens[sequence] as usize)
            .filter(|&key| !case.causal || key as i64 <= position)
            .filter(|&key| case.window.is_none_or(|left| key as i64 >= position - left))
            .filter_map(see)
            .collect();
        // The sort is stable, so ties stay with the earlier key.
        seen.sort_by(|a, b| bias(b.slot).total_cmp(&bias(a.slot)));
        seen.truncate(case.keep.unwrap_or(usize::MAX));
        seen
    }

    fn add_row(&self, at: [usize; 3], seen: &[Seen], results: &mut Results) {
        let [out, grad_q, grad_k, grad_v, grad_mask, grad_sinks, grad_scores] = results;
        let (case, row) = (&self.case, self.row_of(at));
        let (size, value_size) = (case.head_size, case.value_size);
        let sink = if case.sinks { f64::from(self.sinks[at[1]]) } else { f64::NEG_INFINITY };
        let highest = seen.iter().map(|key| key.logit).fold(sink, f64::max);
        let logits = seen.iter().map(|key| key.logit).chain([sink]);
        let sum: f64 = logits.map(|logit| (logit - highest).exp()).sum();
        let weight = |logit: f64| (logit - highest).exp() / sum;
        let factor =
            |key: &Seen| case.dropout.map_or(1.0, |given| dropout_factor(given, at, key.key));
        let value = |key: &Seen| &self.v.exact[key.slot * value_size..];

        let out = &mut out[row * value_size..][..value_size];
        out.fill(0.0);
        seen.iter().for_each(|key| add_scaled(out, weight(key.logit) * factor(key), value(key)));
        let grad_out = &self.grad_out.exact[row * value_size..][..value_size];
        let delta =
            dot(grad_out, out) - if case.grad_lse { self.grad_lse[row].into() } else { 0.0 };
        if case.sinks {
            grad_sinks[at[1]] -= weight(sink) * delta;
        }
        for key in seen {
            let grad_logit = weight(key.logit) * (factor(key) * dot(grad_out, value(key)) - delta);
            let grad_product = grad_logit * key.slope * case.scale;
            let (query, slot) =
                (row * size..(row + 1) * size, key.slot * size..(key.slot + 1) * size);
            add_scaled(&mut grad_q[query.clone()], grad_product, &self.k.exact[slot.clone()]);
            add_scaled(&mut grad_k[slot], grad_product, &self.q.exact[query]);
            add_scaled(
                &mut grad_v[key.slot * value_size..],
                weight(key.logit) * factor(key),
                grad_out,
            );
            for total in [grad_mask.get_mut(key.in_mask), grad_scores.get_mut(key.slot)] {
                total.into_iter().for_each(|total| *total += grad_logit);
            }
        }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(totals: &mut [f64], factor: f64, values: &[f64]) {
    totals.iter_mut().zip(values).for_each(|(total, value)| *total += factor * value);
}

/// As docs/training.md defines it.
fn dropout_factor(Dropout { p, seed, offset }: Dropout, at: [usize; 3], key: usize) -> f64 {
    let mut row = 0u64;
    for word in [seed, offset, ((at[0] as u64) << 32) + at[1] as u64, at[2] as u64] {
        row = (row ^ word).wrapping_add(0x9e3779b97f4a7c15);
        for (shift, multiplier) in [(30, 0xbf58476d1ce4e5b9), (27, 0x94d049bb133111eb), (31, 1)] {
            row = (row ^ (row >> shift)).wrapping_mul(multiplier);
        }
    }
    let fmix32 = |x: u32| {
        let steps = [(16, 0x85ebca6b), (13, 0xc2b2ae35), (16, 1)];
        steps
            .into_iter()
            .fold(x, |x, (shift, multiplier)| (x ^ (x >> shift)).wrapping_mul(multiplier))
    };
    let draw = fmix32(fmix32((row as u32).wrapping_add(key as u32)) ^ (row >> 32) as u32) >> 8;
    if f64::from(draw) < (p * 16_777_216.0).round() { 0.0 } else { 1.0 / (1.0 - p) }
}
