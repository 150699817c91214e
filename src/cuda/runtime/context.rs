//! The CUDA context that a back end works in.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute};

use super::compiled::ARCHITECTURES;
use super::device::{Chip, Device, Limits};
use super::driver::{self, call, device_count};
use crate::error::{Result, require};

/// A device's primary context, which this keeps alive, or one that the host made for itself. The
/// driver counts no references to the latter, so its handle may dangle.
pub struct Context {
    handle: CUcontext,
    /// The device whose primary context this has retained.
    retained: Option<CUdevice>,
    pub device: Device,
}

impl Context {
    /// The calling thread's context if it is on the device, and otherwise the primary one.
    pub fn new(ordinal: Option<usize>, limits: Limits) -> Result<Self> {
        let version = driver::start()?;
        let (current, mut current_device) = (current_context()?, 0);
        if !current.is_null() {
            // SAFETY: the driver has started, and a context is current.
            unsafe { call!(cuCtxGetDevice(&mut current_device)) }?;
        }
        let mut id = current_device;
        if let Some(ordinal) = ordinal {
            let count = device_count();
            require!(
                ordinal < count,
                "cuda_device is {ordinal}; expected one of the {count} devices"
            );
            // SAFETY: the driver has started.
            unsafe { call!(cuDeviceGet(&mut id, ordinal as i32)) }?;
        }
        let device = Device::new(describe(id)?, version, ARCHITECTURES, limits)?;
        if current.is_null() || id != current_device {
            return Self::primary(id, device);
        }
        // Retaining a primary context that is not active would start it, which takes a lot of memory.
        let (mut flags, mut active) = (0, 0);
        // SAFETY: `id` is a device.
        unsafe { call!(cuDevicePrimaryCtxGetState(id, &mut flags, &mut active)) }?;
        let primary = (active != 0).then(|| Self::primary(id, device)).transpose()?;
        let borrowed = || Self { handle: current, retained: None, device };
        Ok(primary.filter(|primary| primary.handle == current).unwrap_or_else(borrowed))
    }

    fn primary(id: CUdevice, device: Device) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `id` is a device. `drop` releases the context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, id)) }?;
        Ok(Self { handle, retained: Some(id), device })
    }

    /// Makes this the thread's context until the result is dropped.
    ///
    /// # Safety
    /// The CUDA context is alive, as it is while any of its memory is.
    pub unsafe fn enter(&self) -> Result<Entered> {
        let pushed = current_context()? != self.handle;
        if pushed {
            // SAFETY: the caller's promise.
            unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }?;
        }
        Ok(Entered { pushed })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(id) = self.retained {
            // SAFETY: `primary` retained it.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(id) };
        }
    }
}

/// Shows that a context is current on this thread.
pub struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: `enter` pushed a context on this thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

fn current_context() -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: only called once the driver has started.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }.map(|()| context)
}

fn describe(id: CUdevice) -> Result<Chip> {
    use CUdevice_attribute::*;
    let get = |attribute| {
        let mut value = 0;
        // SAFETY: the driver has started.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, id)) }.map(|()| value as usize)
    };
    let major = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Chip {
        capability: (10 * major + minor) as u32,
        sm_count: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        l2_bytes: get(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
    })
}
