//! Attention in f64, in plain loops that share nothing with the library.

/// One sequence, row-major `[H,S,D]`, with the values that the library is to see.
pub struct Reference<'a> {
    pub case: &'a crate::harness::Case,
    pub q: &'a [f64],
    pub k: &'a [f64],
    pub v: &'a [f64],
    /// `[Sq,Sk]`, or `[Sk]`.
    pub mask: Option<&'a [f32]>,
    /// `[Hkv,Sk]`.
    pub key_scores: &'a [f32],
    pub sinks: Option<&'a [f32]>,
}

impl Reference<'_> {
    /// The output and the log-sum-exp.
    pub fn attend(&self) -> (Vec<f64>, Vec<f64>) {
        let case = self.case;
        let (mut out, mut lse) = (Vec::new(), Vec::new());
        for head in 0..case.kv_heads * case.group {
            for token in 0..case.tokens {
                let logits = self.logits(head, token);
                let sink = self.sinks.map(|sinks| f64::from(sinks[head]));
                let all = || logits.iter().map(|&(_, logit)| logit).chain(sink);
                let highest = all().fold(f64::NEG_INFINITY, f64::max);
                let sum: f64 = all().map(|logit| (logit - highest).exp()).sum();
                let mut row = vec![0.0; case.value_size];
                for &(key, logit) in &logits {
                    let weight = (logit - highest).exp() / sum;
                    let values =
                        &self.v[(head / case.group * case.slots() + key) * case.value_size..];
                    row.iter_mut().zip(values).for_each(|(total, value)| *total += weight * value);
                }
                out.extend(row);
                lse.push(highest + sum.ln());
            }
        }
        (out, lse)
    }

    /// The keys that a row keeps, with their logits.
    fn logits(&self, head: usize, token: usize) -> Vec<(usize, f64)> {
        let (case, size) = (self.case, self.case.head_size);
        let position = case.keys as i64 - case.tokens as i64 + token as i64;
        let first = head / case.group * case.slots();
        let addend = |key: usize| {
            self.mask.map_or(0.0, |mask| f64::from(mask[(token * case.slots() + key) % mask.len()]))
        };
        let mut keys: Vec<usize> = (0..case.keys)
            .filter(|&key| !case.causal || key as i64 <= position)
            .filter(|&key| case.window.is_none_or(|left| key as i64 >= position - left))
            .filter(|&key| addend(key) != f64::NEG_INFINITY)
            .collect();
        let key_score =
            |key: usize| case.keep.map_or(0.0, |_| f64::from(self.key_scores[first + key]));
        // The sort is stable, so ties stay with the earlier key.
        keys.sort_by(|&a, &b| key_score(b).total_cmp(&key_score(a)));
        keys.truncate(case.keep.unwrap_or(usize::MAX));
        let query = &self.q[(head * case.tokens + token) * size..][..size];
        let logit = |key: usize| {
            let product: f64 =
                query.iter().zip(&self.k[(first + key) * size..]).map(|(q, k)| q * k).sum();
            let score = product / (size as f64).sqrt();
            case.softcap.map_or(score, |cap| cap * (score / cap).tanh())
                + addend(key)
                + key_score(key)
        };
        keys.into_iter().map(|key| (key, logit(key))).collect()
    }
}
