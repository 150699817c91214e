//! The CUDA driver, loaded at run time: its version and its errors.

use std::ffi::CStr;
use std::ptr::null;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use super::compiled::NVCC_VERSION;
use crate::error::{Error, Result, error};

/// Calls a driver function, and turns a failure into an error that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match cudarc::driver::sys::$function($($argument),*) {
            cudarc::driver::sys::CUresult::CUDA_SUCCESS => Ok(()),
            code => Err($crate::cuda::runtime::driver::failure(stringify!($function), code)),
        }
    };
}
pub(in crate::cuda) use call;

/// A CUDA release, as major and minor.
pub type Version = (u32, u32);

#[cold]
pub fn failure(function: &str, code: CUresult) -> Error {
    if code == CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        && let Ok(driver) = start()
    {
        // Machine code runs on any driver of nvcc's major release, but PTX needs the minor too.
        return too_old(driver, NVCC_VERSION, NVCC_VERSION);
    }
    let mut text = null();
    // SAFETY: the driver leaves `text` null, or points it at a static string.
    let text = unsafe {
        sys::cuGetErrorString(code, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let (text, code_number) = (text.to_str().unwrap_or_default(), code as u32);
    if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        error!(OutOfMemory, "{function}: the CUDA device is {text}")
    } else {
        error!(DeviceError, "{function} failed with CUDA error {code_number}: {text}")
    }
}

/// Starts the driver, and returns the newest CUDA release that it runs. No other driver function
/// may be called until this has succeeded: cudarc panics on a missing symbol.
pub fn start() -> Result<Version> {
    static VERSION: OnceLock<Result<Version>> = OnceLock::new();
    let start = || {
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(error!(
                DeviceError,
                "CUDA needs the NVIDIA driver, and libcuda.so.1 was not found"
            ));
        }
        let mut number = 0;
        // SAFETY: every driver has these two functions.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut number))) }?;
        let version = (number as u32 / 1000, number as u32 % 1000 / 10);
        check_version(version, NVCC_VERSION).map(|()| version)
    };
    VERSION.get_or_init(start).clone()
}

fn check_version(driver: Version, nvcc: Version) -> Result<()> {
    if driver.0 < nvcc.0 { Err(too_old(driver, nvcc, (nvcc.0, 0))) } else { Ok(()) }
}

fn too_old(driver: Version, nvcc: Version, needed: Version) -> Error {
    let rebuild = if driver.0 < 12 {
        ""
    } else {
        ", or build again with an nvcc of the driver's release (12.1 at least), as in \
         `NVCC=/path/to/nvcc pip install .` or `make NVCC=/path/to/nvcc`"
    };
    error!(
        DeviceError,
        "the NVIDIA driver is for CUDA {}.{}, and kernels built by nvcc {}.{} need one for CUDA \
         {}.{} or later. Update the driver{rebuild}",
        driver.0,
        driver.1,
        nvcc.0,
        nvcc.1,
        needed.0,
        needed.1
    )
}

/// 0 without a driver that can run the kernels.
pub fn device_count() -> usize {
    let mut count = 0;
    // SAFETY: the driver has started.
    start()
        .and_then(|_| unsafe { call!(cuDeviceGetCount(&mut count)) })
        .map_or(0, |()| count as usize)
}

/// Runs set-up work, such as an allocation, that would otherwise break a graph capture.
pub fn outside_capture<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: this swaps a setting of the calling thread, and the second call swaps it back.
    let mut swap = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    swap()?;
    let result = work();
    swap()?;
    result
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn an_old_driver_is_told_the_version_needed_and_the_way_out() {
        let error = check_version((12, 4), (13, 0)).unwrap_err();
        for words in ["is for CUDA 12.4", "CUDA 13.0 or later", "Update the driver", "pip install"]
        {
            assert!(error.message().contains(words), "{error}");
        }
        let error = check_version((11, 8), (12, 6)).unwrap_err();
        assert!(error.message().ends_with("CUDA 12.0 or later. Update the driver"), "{error}");
        assert_eq!(check_version((12, 0), (12, 6)), Ok(()));
        assert_eq!(check_version((13, 0), (12, 6)), Ok(()));
    }
}
