//! Top-k beside a window, or a mask that varies by row, where a key may leave the best and return.
//!
//! The pre-pass sorts a head's keys, best first, which gives each a *place*. A row's *threshold* is
//! the place below which it sees `keep` keys. A task sweeps its rows with a bit set of the places
//! that the row sees, so a row costs only its differences from the one before.

use std::ops::Range;

use super::{Selection, dynamic_mask, key_of, rank};
use crate::addends;
use crate::arena::Arena;
use crate::cpu::sequence::{Sequence, Task};
use crate::simd::{Vector, vectorized};
use crate::view::View;
use crate::visibility::intersect;

/// Places count from here, so that their bits are normal f32s, which vectors compare in the same
/// order.
const FIRST_PLACE: u32 = f32::MIN_POSITIVE.to_bits();
pub const MAX_KEYS: usize = (f32::MAX.to_bits() - FIRST_PLACE) as usize;
const WORD: usize = u64::BITS as usize;

/// Fills `places` for each of the sequence's keys.
pub fn find_places(sequence: &Sequence, head: usize, ranks: &mut [u64], places: &mut [u32]) {
    let (mask, keys) = (dynamic_mask(sequence), sequence.keys());
    let ranks = &mut ranks[..keys.len()];
    for (slot, key) in ranks.iter_mut().zip(keys.clone()) {
        *slot = rank(mask, sequence, head, key);
    }
    ranks.sort_unstable();
    for (place, &rank) in (FIRST_PLACE..).zip(ranks.iter().rev()) {
        places[key_of(rank) as usize - keys.start] = place;
    }
}

pub struct Sweep<'a> {
    /// Bit sets of the task's keys: those that the mask shows to the row, those that the row sees,
    /// and those that any row has seen.
    shown: &'a mut [u64],
    seen: &'a mut [u64],
    ever_seen: &'a mut [u64],
    places: &'a mut [u64],
    thresholds: &'a mut [f32],
}

impl<'a> Sweep<'a> {
    pub fn new(keys: usize, rows: usize, arena: &mut Arena<'a>) -> Self {
        let [shown, seen, ever_seen, places] =
            std::array::from_fn(|_| arena.take(keys.div_ceil(WORD)));
        Self { shown, seen, ever_seen, places, thresholds: arena.take(rows) }
    }

    /// `read_mask` is an instance of [`read_mask`], so that this is compiled once.
    #[inline(never)]
    pub fn run(
        self,
        task: &Task,
        places: &'a [u32],
        kept: &'a mut [u32],
        read_mask: fn(&View, [usize; 3], Range<usize>, &mut [u64]),
    ) -> (&'a [u32], Selection<'a>) {
        let (sequence, keep) = (&task.sequence, dynamic_mask(&task.sequence).keep);
        let (first_key, mask) = (sequence.keys().start, sequence.problem.mask.as_ref());
        let keys =
            intersect(&task.keys, &sequence.visible.seen_by_any(sequence.tokens_of(&task.rows)));
        let place_of = |nth: usize| (places[keys.start - first_key + nth] - FIRST_PLACE) as usize;
        let words = keys.len().div_ceil(WORD);
        let [shown, seen, ever_seen] =
            [self.shown, self.seen, self.ever_seen].map(|set| &mut set[..words]);
        shown.fill(u64::MAX);
        seen.fill(0);
        ever_seen.fill(0);
        let mut best = BestPlaces::new(&mut self.places[..places.len().div_ceil(WORD)]);

        let (mut last_token, mut last_mask_row, mut highest) = (None, None, 0);
        let rows = sequence.rows_at(task.heads.start, task.rows.clone());
        for (threshold, (token, at)) in self.thresholds.iter_mut().zip(rows) {
            let new_mask_row =
                mask.filter(|mask| last_mask_row.replace(mask.at(at)) != Some(mask.at(at)));
            if let Some(mask) = new_mask_row {
                read_mask(mask, at, keys.clone(), shown);
            }
            if last_token.replace(token) != Some(token) || new_mask_row.is_some() {
                let bounds = intersect(&sequence.visible.seen_by_any(token..token + 1), &keys);
                for word in 0..words {
                    let now = shown[word] & bits_in(&bounds, keys.start + word * WORD);
                    if now == seen[word] {
                        continue;
                    }
                    for bit in ones(now ^ seen[word]) {
                        best.toggle(place_of(word * WORD + bit));
                    }
                    (seen[word], ever_seen[word]) = (now, ever_seen[word] | now);
                }
                best.settle(keep);
                highest = highest.max(best.threshold);
            }
            *threshold = f32::from_bits(FIRST_PLACE + best.threshold as u32);
        }

        let mut count = 0;
        for (word, &bits) in ever_seen.iter().enumerate() {
            for nth in ones(bits).map(|bit| word * WORD + bit) {
                kept[count] = (keys.start + nth) as u32;
                count += usize::from(place_of(nth) < highest);
            }
        }
        let (places, of_rows) = (bytemuck::cast_slice(places), &*self.thresholds);
        (&kept[..count], Selection::Thresholds { places, first_key, of_rows })
    }
}

/// The places that a row sees, and how many of them are below its threshold.
struct BestPlaces<'a> {
    set: &'a mut [u64],
    all: usize,
    threshold: usize,
    below: usize,
}

impl<'a> BestPlaces<'a> {
    fn new(set: &'a mut [u64]) -> Self {
        set.fill(0);
        Self { set, all: 0, threshold: 0, below: 0 }
    }

    #[inline(always)]
    fn toggle(&mut self, place: usize) {
        self.set[place / WORD] ^= 1 << (place % WORD);
        let change = if self.set[place / WORD] >> (place % WORD) & 1 != 0 { 1 } else { -1 };
        self.all = self.all.wrapping_add_signed(change);
        self.below =
            self.below.wrapping_add_signed(if place < self.threshold { change } else { 0 });
    }

    /// Moves the threshold until `keep` places are below it, or all of them.
    fn settle(&mut self, keep: usize) {
        while self.below < keep.min(self.all) {
            let above = self.set[self.threshold / WORD] >> (self.threshold % WORD);
            self.threshold += match above {
                0 => WORD - self.threshold % WORD,
                _ => above.trailing_zeros() as usize + 1,
            };
            self.below += usize::from(above != 0);
        }
        while self.below > keep {
            let last = self.threshold - 1;
            let beneath = self.set[last / WORD] << (WORD - 1 - last % WORD);
            self.threshold -= match beneath {
                0 => last % WORD + 1,
                _ => beneath.leading_zeros() as usize + 1,
            };
            self.below -= usize::from(beneath != 0);
        }
    }
}

/// Sets a bit of `shown` for each of `keys` that a row of the mask does not hide.
pub fn read_mask<V: Vector>(mask: &View, at: [usize; 3], keys: Range<usize>, shown: &mut [u64]) {
    vectorized!(V, {
        // Long runs spread the cost of finding and checking the mask's row.
        const VECTORS: usize = 64;
        let (mut addends, run) = ([V::zero(); VECTORS], VECTORS * V::LANES);
        for (shown, first) in shown.chunks_mut(run / WORD).zip(keys.clone().step_by(run)) {
            addends::span(mask, at, first..keys.end.min(first + run), &mut addends);
            for (shown, addends) in shown.iter_mut().zip(addends.chunks_exact(WORD / V::LANES)) {
                let mut hidden = 0;
                for (nth, addends) in addends.iter().enumerate() {
                    hidden |=
                        u64::from(addends.lanes_below(V::splat(f32::MIN))) << (nth * V::LANES);
                }
                *shown = !hidden;
            }
        }
    })
}

/// The bits of `range` in the word that starts at `first`.
#[inline(always)]
fn bits_in(range: &Range<usize>, first: usize) -> u64 {
    let from = |bound: usize| u64::MAX.unbounded_shl(bound.saturating_sub(first) as u32);
    from(range.start) & !from(range.end)
}

/// The indices of a word's set bits.
#[inline(always)]
fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
