//! The layout of a call's intermediate results in device memory, the context's or the caller's.

use super::driver::call;
use super::launch::Queue;
use crate::cuda::params::View;
use crate::error::{Result, require};
use crate::view::View as Checked;

const ALIGNMENT: usize = 256;

/// The scratch that a call needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Kernels find these zero and leave them zero, so all of a call's kernels use the same ones.
    pub counters: usize,
    bytes: usize,
}

impl Needs {
    /// Sets an aligned piece aside, and returns its offset from [`Scratch::bytes`].
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        let offset = self.bytes;
        self.bytes =
            offset.saturating_add(bytes).saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        offset as u64
    }

    /// A contiguous tensor of rows, in which a dimension of size 1 broadcasts. Its data is an
    /// offset until [`Scratch::place`].
    pub fn reserve_rows(&mut self, [batches, heads, rows]: [usize; 3], row_bytes: usize) -> View {
        let stride = |size: usize, bytes: usize| if size == 1 { 0 } else { bytes as i64 };
        View {
            data: self.reserve((batches * heads * rows).saturating_mul(row_bytes)),
            batch: stride(batches, heads * rows * row_bytes),
            head: stride(heads, rows * row_bytes),
            row: stride(rows, row_bytes),
            ..View::default()
        }
    }

    /// The same with a type, and with rows that start at multiples of 16 bytes.
    pub fn reserve_tensor(&mut self, rows: [usize; 3], columns: usize, dtype: i32) -> View {
        let size = View { dtype, ..View::default() }.element_size();
        let view = self.reserve_rows(rows, (columns * size).next_multiple_of(16));
        let vectorizable = (columns * size).is_multiple_of(16).into();
        View { column: size as i64, dtype, vectorizable, ..view }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn counter_bytes(&self) -> usize {
        self.counters * size_of::<u32>()
    }

    pub fn workspace_size(&self) -> usize {
        match self.bytes.saturating_add(self.counter_bytes()) {
            0 => 0,
            bytes => bytes.saturating_add(ALIGNMENT - 1),
        }
    }
}

/// Device addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scratch {
    pub counters: u64,
    pub bytes: u64,
}

impl Scratch {
    /// For planning: a view placed here is present and aligned, as it will be in the real scratch.
    pub const PLANNED: Self = Self { counters: 0, bytes: ALIGNMENT as u64 };

    /// Turns the offset of a view from [`Needs::reserve_rows`] into an address.
    pub fn place(&self, view: View) -> View {
        View { data: self.bytes + view.data, ..view }
    }

    /// Scratch in the caller's workspace, whose counters still need [`Self::clear`].
    pub fn lent(workspace: &Checked, needs: Needs) -> Result<Self> {
        let (size, needed) = (workspace.shape[0], needs.workspace_size());
        require!(size >= needed, "workspace has {size} bytes; expected {needed} or more");
        let bytes = workspace.data.addr().next_multiple_of(ALIGNMENT);
        Ok(Self { bytes: bytes as u64, counters: (bytes + needs.bytes) as u64 })
    }

    /// Zeroes the counters.
    ///
    /// # Safety
    /// This scratch was made for `needs`.
    pub unsafe fn clear(&self, needs: Needs, queue: &Queue) -> Result<()> {
        if needs.counters == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemsetD32Async(self.counters, 0, needs.counters, queue.stream())) }
    }
}
