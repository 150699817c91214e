//! What the CPU back ends run on: an instruction set, threads and scratch.

use std::slice;

use crate::error::{Result, require};
use crate::isa::Isa;
use crate::memory::try_zeroed;
use crate::simd::prefetch::LINE;
use crate::threads::{ParallelFor, Threads};
use crate::view::View;

pub struct Host {
    pub isa: Isa,
    pub threads: Threads,
    pub scratch: Scratch,
}

impl Host {
    pub fn new(
        threads: usize,
        parallel_for: Option<ParallelFor>,
        isa: Option<&str>,
    ) -> Result<Self> {
        Ok(Self {
            isa: Isa::select(isa)?,
            threads: Threads::new(threads, parallel_for)?,
            scratch: Scratch(Vec::new()),
        })
    }
}

/// Grows and never shrinks, so a warm call allocates nothing.
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// What a caller must lend for `bytes` of scratch.
    pub fn workspace_size(bytes: usize) -> usize {
        bytes.saturating_add(LINE)
    }

    /// `bytes` with arbitrary contents, from the caller's workspace if there is one.
    pub fn get(&mut self, bytes: usize, workspace: Option<&View>) -> Result<&mut [u8]> {
        let needed = Self::workspace_size(bytes);
        let memory = match workspace {
            Some(workspace) => {
                let (data, size) = (workspace.data, workspace.shape[0]);
                require!(size >= needed, "workspace has {size} bytes; expected at least {needed}");
                // SAFETY: the workspace is lent for this call, and overlaps nothing else in it.
                unsafe { slice::from_raw_parts_mut(data, needed) }
            }
            None => {
                if self.0.len() < needed {
                    // Headroom, so that a cache that grows by a token a step seldom reallocates.
                    self.0 = Vec::new();
                    self.0 = try_zeroed(needed.saturating_add(needed / 4))?;
                }
                &mut self.0
            }
        };
        let padding = memory.as_ptr().addr().wrapping_neg() % LINE;
        Ok(&mut memory[padding..padding + bytes])
    }
}
