//! Which keys a row sees, before any mask: causality, windows and lengths reduce to an interval.

use std::ops::Range;

/// A row at position `p` sees `p - left ..= p + right`. Causality is a `right` of 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// Never negative.
    pub left: Option<i64>,
    /// Never negative.
    pub right: Option<i64>,
}

/// The interval of keys of each token of one sequence. Both ends move on by one a token.
#[derive(Clone, Copy, Debug)]
pub struct VisibleKeys {
    /// Token 0's interval, not yet cut to the valid keys.
    pub start: i64,
    pub end: i64,
    pub kv_len: usize,
}

impl VisibleKeys {
    /// Further from 0 than any token count can bring back, and far from overflow.
    const FAR: i64 = 1 << 33;

    pub fn new(window: Window, start_pos: i64, kv_len: usize) -> Self {
        let near = |bound: i64| bound.clamp(-Self::FAR, Self::FAR);
        Self {
            start: window.left.map_or(-Self::FAR, |left| near(start_pos.saturating_sub(left))),
            end: window.right.map_or(Self::FAR, |right| near(start_pos.saturating_add(right)) + 1),
            kv_len,
        }
    }

    /// The keys that at least one of these tokens sees.
    pub fn seen_by_any(&self, tokens: Range<usize>) -> Range<usize> {
        if tokens.is_empty() { 0..0 } else { self.between(tokens.start, tokens.end - 1) }
    }

    /// The keys that each of these tokens sees. There must be at least one token.
    pub fn seen_by_all(&self, tokens: Range<usize>) -> Range<usize> {
        self.between(tokens.end - 1, tokens.start)
    }

    /// From the start of one token's interval to the end of another's.
    #[inline(never)]
    fn between(&self, from: usize, to: usize) -> Range<usize> {
        let valid = |key: i64| key.clamp(0, self.kv_len as i64) as usize;
        let start = valid(self.start + from as i64);
        start..valid(self.end + to as i64).max(start)
    }
}

/// What two ranges have in common. An empty result still has `start <= end`.
pub fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}
