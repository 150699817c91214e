//! Stream capture: which graph a stream is recording, and when that graph is gone.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUgraph};

use super::driver::call;
use super::launch::Queue;
use crate::error::Result;
use crate::os;

/// A capture in progress. It lasts at least as long as the call that found it.
pub struct Capture {
    /// Unique in the process.
    pub id: u64,
    graph: CUgraph,
}

impl Capture {
    #[inline]
    pub fn of(queue: &Queue) -> Result<Option<Self>> {
        use sys::CUstreamCaptureStatus::*;
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        // SAFETY: a queue's stream is alive, and the last two results are optional.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(
                queue.stream(),
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        }?;
        // An invalidated capture has no graph, and the launch that follows reports it.
        Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(Self { id, graph }))
    }

    /// Attaches a user object to the graph. The driver copies it to every graph and executable
    /// that is made from this one, and destroys it when all are gone and their launches are done.
    pub fn watch(&self) -> Result<GraphLife> {
        unsafe extern "C" fn end(flag: *mut c_void) {
            // SAFETY: this is the reference that `watch` gave the driver, which calls this once.
            unsafe { Arc::<AtomicBool>::from_raw(flag.cast()) }.store(true, Ordering::Release);
        }
        const NO_SYNC: u32 = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // A graph may be destroyed after the host has closed this library, and the driver then
        // calls into it.
        os::keep_library_loaded();
        let (life, mut object) = (GraphLife(Arc::default()), null_mut());
        let flag = Arc::into_raw(life.0.clone()).cast_mut().cast();
        // SAFETY: the graph is being captured, and the object takes over the reference in `flag`.
        unsafe {
            if let Err(error) = call!(cuUserObjectCreate(&mut object, flag, Some(end), 1, NO_SYNC))
            {
                end(flag);
                return Err(error);
            }
            let retained = call!(cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1)))?;
        }
        Ok(life)
    }
}

pub struct GraphLife(Arc<AtomicBool>);

impl GraphLife {
    /// The graph's kernels have all finished, and can never be launched again.
    pub fn is_over(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}
