//! Buffers of vectors, for code that does not know their type.

use crate::arena::Arena;
use crate::cpu::microkernels::matmul::{Micropanels, Words};

/// Runs of vectors, such as micropanels or rows. A place in them is `[run, vector]`.
pub struct Runs<'a> {
    floats: &'a mut [f32],
    /// In vectors.
    stride: usize,
    lanes: usize,
}

/// Vector `[i, j]` of these is `i * strides[0] + j * strides[1]` vectors into `floats`.
pub struct Strided<S> {
    pub floats: S,
    pub strides: [usize; 2],
}

impl<'a> Runs<'a> {
    /// The floats of a run of `len` vectors. Runs an odd number of vectors apart spread over all the
    /// cache's sets.
    pub fn floats_per_run(len: usize, lanes: usize) -> usize {
        (len | 1) * lanes
    }

    #[inline(never)]
    pub fn new(count: usize, len: usize, lanes: usize, arena: &mut Arena<'a>) -> Self {
        Self::over(arena.take(count * Self::floats_per_run(len, lanes)), len, lanes)
    }

    pub fn over(floats: &'a mut [f32], len: usize, lanes: usize) -> Self {
        Self { floats, stride: len | 1, lanes }
    }

    /// Everything from a place on.
    pub fn at(&self, [run, vector]: [usize; 2]) -> &[f32] {
        &self.floats[(run * self.stride + vector) * self.lanes..]
    }

    pub fn at_mut(&mut self, [run, vector]: [usize; 2]) -> &mut [f32] {
        &mut self.floats[(run * self.stride + vector) * self.lanes..]
    }

    /// The first `len` vectors of a run.
    pub fn run(&mut self, run: usize, len: usize) -> &mut [f32] {
        let floats = len * self.lanes;
        &mut self.at_mut([run, 0])[..floats]
    }

    pub fn micropanels(&self, place: [usize; 2]) -> Micropanels<&[f32]> {
        Micropanels { vectors: self.at(place), stride: self.stride }
    }

    pub fn micropanels_mut(&mut self, place: [usize; 2]) -> Micropanels<&mut [f32]> {
        Micropanels { stride: self.stride, vectors: self.at_mut(place) }
    }

    /// As a product's broadcast side, with a run for each of its rows.
    pub fn rows(&self, place: [usize; 2]) -> Words<'_> {
        Words { words: self.at(place), row_stride: self.stride * self.lanes, depth_stride: 1 }
    }

    /// The same, with a run for each step of the sum.
    pub fn columns(&self, place: [usize; 2]) -> Words<'_> {
        Words { words: self.at(place), row_stride: 1, depth_stride: self.stride * self.lanes }
    }

    /// Indexed by vector, and then by run.
    pub fn across(&self, place: [usize; 2]) -> Strided<&[f32]> {
        Strided { floats: self.at(place), strides: [1, self.stride] }
    }

    pub fn across_mut(&mut self, place: [usize; 2]) -> Strided<&mut [f32]> {
        Strided { strides: [1, self.stride], floats: self.at_mut(place) }
    }
}

impl<S> Strided<S> {
    /// Neighbouring vectors, by the second index.
    pub fn line(floats: S) -> Self {
        Self { floats, strides: [0, 1] }
    }

    /// With the two indices swapped.
    pub fn swapped(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }
}
