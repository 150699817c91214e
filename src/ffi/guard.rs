//! The one boundary that errors and panics stop at.

use std::cell::RefCell;
use std::ffi::c_char;

use super::types::CUSTOM_SDPA_OK;
use crate::error::{Error, Result};
use crate::float_mode::FloatMode;
use crate::panics;

thread_local! {
    /// A C string. It has no destructor, which would keep the library from being unloaded.
    static LAST_ERROR: RefCell<[u8; Error::MAX_MESSAGE + 1]> =
        const { RefCell::new([0; Error::MAX_MESSAGE + 1]) };
}

/// Runs the body of an entry point, and records how it ended.
pub fn guard(body: impl FnOnce() -> Result<()>) -> i32 {
    // There a thread that ends calls back into this library, to free its thread-local variables.
    #[cfg(target_os = "android")]
    crate::os::keep_library_loaded();
    let _mode = FloatMode::enter();
    panics::silence();
    let outcome = panics::catch(body);
    let message = outcome.as_ref().err().map_or("", Error::message);
    LAST_ERROR.with_borrow_mut(|buffer| {
        buffer[..message.len()].copy_from_slice(message.as_bytes());
        buffer[message.len()] = 0;
    });
    outcome.map_or_else(|error| error.status() as i32, |()| CUSTOM_SDPA_OK)
}

/// Why this thread's last call failed, or "" if it did not. Never NULL; valid until this thread's
/// next call.
#[unsafe(no_mangle)]
pub extern "C" fn custom_sdpa_last_error() -> *const c_char {
    LAST_ERROR.with(|buffer| buffer.as_ptr().cast())
}
