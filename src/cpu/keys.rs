//! Which keys a task reads, and where dense, paged and gathered caches keep them.

use std::ops::Range;

use super::sequence::Sequence;
use crate::view::View;
use crate::visibility::intersect;

/// Positions in a sequence's cache, in the order of reading. A key's *number* is its place among them, from 0.
#[derive(Clone)]
pub enum Keys<'a> {
    Span(Range<usize>),
    List(&'a [u32]),
}

/// Keys in neighbouring slots: indices along the first and third dimensions of a cache and of its
/// scales.
#[derive(Clone, Copy)]
pub struct Run {
    pub page: usize,
    pub slot: usize,
    pub len: usize,
}

impl Keys<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Span(span) => span.len(),
            Self::List(list) => list.len(),
        }
    }

    #[inline(always)]
    pub fn position(&self, nth: usize) -> usize {
        match self {
            Self::Span(span) => span.start + nth,
            Self::List(list) => list[nth] as usize,
        }
    }

    /// The numbers of the keys at these positions. For a list, all: it was made for the rows.
    #[inline(always)]
    pub fn numbers_in(&self, positions: Range<usize>) -> Range<usize> {
        let Self::Span(span) = self else { return 0..self.len() };
        let common = intersect(span, &positions);
        if common.is_empty() { 0..0 } else { common.start - span.start..common.end - span.start }
    }

    /// From the lowest position to the highest.
    #[inline(always)]
    pub fn extent(&self) -> Range<usize> {
        match self {
            Self::Span(span) => span.clone(),
            Self::List(list) => extent(list),
        }
    }

    #[inline(always)]
    pub fn lie_in(&self, positions: &Range<usize>) -> bool {
        let extent = self.extent();
        positions.start <= extent.start && extent.end <= positions.end
    }

    /// The keys that have these numbers, or as many of them as there are.
    #[inline(always)]
    pub fn part(&self, numbers: Range<usize>) -> Self {
        let (start, end) = (numbers.start.min(self.len()), numbers.end.min(self.len()));
        match self {
            Self::Span(span) => Self::Span(span.start + start..span.start + end),
            Self::List(list) => Self::List(&list[start..end]),
        }
    }

    #[inline(always)]
    pub fn runs(&self, sequence: &Sequence) -> impl Iterator<Item = Run> {
        let mut done = 0;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let run = (done < self.len()).then(|| self.run_from(sequence, done))?;
                done += run.len;
                Some(run)
            },
        )
    }

    /// The longest run that starts at the `first` key. Out of line, since every reader of a cache
    /// would have a copy.
    #[inline(never)]
    fn run_from(&self, sequence: &Sequence, first: usize) -> Run {
        let (batch, position) = (&sequence.problem.batch, self.position(first));
        let (page, slot) = batch.locate(sequence.index, position);
        let room = (self.len() - first).min(batch.page_size - slot);
        let len = match self {
            Self::Span(_) => room,
            Self::List(list) => {
                (1..room).find(|&nth| list[first + nth] as usize != position + nth).unwrap_or(room)
            }
        };
        Run { page, slot, len }
    }

    /// Calls `visit` with each key's number, its index into `cache`, and its row there.
    #[inline(always)]
    pub fn for_each(
        &self,
        sequence: &Sequence,
        cache: &View,
        head: usize,
        mut visit: impl FnMut(usize, [usize; 3], &[u8]),
    ) {
        let mut first = 0;
        for Run { page, slot, len } in self.runs(sequence) {
            for (i, row) in cache.rows([page, head, slot], len).enumerate() {
                visit(first + i, [page, head, slot + i], row);
            }
            first += len;
        }
    }

    /// Fills the start of `bias` with the dynamic mask's scores, if there is such a mask.
    #[inline(always)]
    pub fn biases(&self, sequence: &Sequence, head: usize, bias: &mut [f32]) {
        if let Some(mask) = &sequence.problem.dynamic_mask {
            self.gather(&mask.scores, [sequence.index, head], bias);
        }
    }

    #[inline(never)]
    fn gather(&self, scores: &View, [batch, head]: [usize; 2], to: &mut [f32]) {
        for (nth, to) in to[..self.len()].iter_mut().enumerate() {
            *to = scores.float([batch, head, self.position(nth)]);
        }
    }
}

#[inline(never)]
fn extent(list: &[u32]) -> Range<usize> {
    let (low, end) =
        list.iter().fold((u32::MAX, 0), |(low, end), &key| (low.min(key), end.max(key + 1)));
    low.min(end) as usize..end as usize
}
