//! Loads the embedded kernels when they are first needed, and launches them on a stream.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUfunction, CUfunction_attribute, CUlibrary, CUstream};

use super::compiled::{FUNCTION_COUNT, Function, IMAGES};
use super::context::{Context, Entered};
use super::driver::{call, outside_capture};
use crate::error::{Result, error};

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Blocks in a cluster, along the grid's first dimension; 1 for none.
    pub cluster: u32,
}

impl Shape {
    /// A row of blocks, without clusters.
    pub fn new(blocks: usize, threads: usize, shared_bytes: usize) -> Result<Self> {
        if blocks > i32::MAX as usize {
            return Err(error!(
                Unsupported,
                "the call needs {blocks} CUDA blocks; expected fewer than 2^31"
            ));
        }
        Ok(Self {
            grid: [blocks as u32, 1],
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            cluster: 1,
        })
    }
}

/// A kernel's argument, which the launch copies.
#[repr(transparent)]
pub struct Arg<'a>(*const c_void, PhantomData<&'a ()>);

pub fn arg<T>(value: &T) -> Arg<'_> {
    Arg(std::ptr::from_ref(value).cast(), PhantomData)
}

#[derive(Clone, Copy)]
struct Loaded {
    handle: CUfunction,
    /// Code for sm_90 and later waits for earlier kernels itself (programmatic dependent launch).
    starts_early: bool,
}

/// A CUDA context, the stream that work goes on, and the kernels that are loaded in the context.
pub struct Launcher {
    context: Context,
    stream: CUstream,
    loaded: [Cell<Option<Loaded>>; FUNCTION_COUNT],
}

impl Launcher {
    /// On the default stream.
    pub fn new(context: Context) -> Self {
        Self { context, stream: null_mut(), loaded: [const { Cell::new(None) }; _] }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// # Safety
    /// The stream belongs to the CUDA context, and lives while queues use it.
    pub unsafe fn set_stream(&mut self, stream: CUstream) {
        self.stream = stream;
    }

    /// # Safety
    /// As for [`Context::enter`].
    pub unsafe fn queue(&self) -> Result<Queue<'_>> {
        // SAFETY: the caller's promise.
        Ok(Queue { launcher: self, _entered: unsafe { self.context.enter() }? })
    }
}

/// A launcher whose CUDA context is current.
pub struct Queue<'a> {
    launcher: &'a Launcher,
    _entered: Entered,
}

impl Queue<'_> {
    pub fn stream(&self) -> CUstream {
        self.launcher.stream
    }

    /// Does all that can fail in a launch ahead of it.
    pub fn prepare(&self, kernel: Function) -> Result<()> {
        self.find(kernel).map(drop)
    }

    /// # Safety
    /// `arguments` are those that the kernel declares, `shape` is one that it was written for, and
    /// the memory that they name stays valid until it has run.
    pub unsafe fn launch(&self, kernel: Function, shape: Shape, arguments: &[Arg]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_as(kernel, shape, arguments, false) }
    }

    /// With `is_cooperative`, the driver sees to it that all the blocks run at once.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub unsafe fn launch_as(
        &self,
        kernel: Function,
        shape: Shape,
        arguments: &[Arg],
        is_cooperative: bool,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let loaded = self.find(kernel)?;
        let attribute = |id| sys::CUlaunchAttribute {
            id,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        let mut attributes = [
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        ]
        .map(attribute);
        attributes[0].value.programmaticStreamSerializationAllowed = 1;
        if is_cooperative {
            attributes[0] = attribute(CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
            attributes[0].value.cooperative = 1;
        }
        attributes[1].value.clusterDim.x = shape.cluster;
        attributes[1].value.clusterDim.y = 1;
        attributes[1].value.clusterDim.z = 1;
        let first = usize::from(!loaded.starts_early && !is_cooperative);
        let attributes = &mut attributes[first..1 + usize::from(shape.cluster > 1)];
        let config = sys::CUlaunchConfig {
            gridDimX: shape.grid[0],
            gridDimY: shape.grid[1],
            gridDimZ: 1,
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: self.launcher.stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let arguments = arguments.as_ptr().cast_mut().cast();
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe { call!(cuLaunchKernelEx(&config, loaded.handle, arguments, null_mut())) }
    }

    #[inline]
    fn find(&self, kernel: Function) -> Result<Loaded> {
        let slot = &self.launcher.loaded[usize::from(kernel.index)];
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        outside_capture(|| self.load(kernel)).inspect(|&loaded| slot.set(Some(loaded)))
    }

    #[cold]
    fn load(&self, kernel: Function) -> Result<Loaded> {
        use CUfunction_attribute::*;
        let library = library(kernel.image.into())?;
        let (mut handle, mut function, mut static_bytes, mut target) =
            (null_mut(), null_mut(), 0, 0);
        // SAFETY: each handle comes from the call before, and a context is current.
        unsafe {
            call!(cuLibraryGetKernel(&mut handle, library, kernel.name.as_ptr()))?;
            call!(cuKernelGetFunction(&mut function, handle))?;
            call!(cuFuncGetAttribute(&mut target, CU_FUNC_ATTRIBUTE_PTX_VERSION, function))?;
            call!(cuFuncGetAttribute(
                &mut static_bytes,
                CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                function
            ))?;
            let dynamic_bytes = self.launcher.context.device.shared_bytes as i32 - static_bytes;
            call!(cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                dynamic_bytes
            ))?;
        }
        Ok(Loaded {
            handle: function,
            starts_early: target >= 90 && self.launcher.context.device.overlaps_launches,
        })
    }
}

/// All contexts share an image. It is never unloaded, since a graph may still hold its kernels.
fn library(image: usize) -> Result<CUlibrary> {
    static ADDRESSES: Mutex<[usize; IMAGES.len()]> = Mutex::new([0; IMAGES.len()]);
    let address = &mut ADDRESSES.lock().unwrap_or_else(PoisonError::into_inner)[image];
    if *address == 0 {
        let (mut library, fatbin) = (null_mut(), IMAGES[image].0.as_ptr().cast());
        // SAFETY: the image is a fatbin, which the driver copies.
        unsafe {
            call!(cuLibraryLoadData(
                &mut library,
                fatbin,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0
            ))
        }?;
        *address = library as usize;
    }
    Ok(*address as CUlibrary)
}
