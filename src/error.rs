//! Failures, as a status for programs and a message for people.

use std::fmt::{self, Write};

/// The class of a failure. The values are the C ABI's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The request is wrong.
    InvalidArgument = 1,
    /// The request is right, but this build or device cannot serve it.
    Unsupported = 2,
    /// Memory could not be had.
    OutOfMemory = 3,
    /// The CUDA driver is absent, or reported a failure.
    DeviceError = 4,
    /// A fault in this library.
    Internal = 5,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    status: Status,
    message: String,
}

/// The result of any call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Longer messages are cut, so that reporting a failure cannot itself abort.
    pub(crate) const MAX_MESSAGE: usize = 511;

    #[cold]
    pub(crate) fn new(status: Status, message: fmt::Arguments) -> Self {
        struct Bounded(String);
        impl Write for Bounded {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                for character in text.chars() {
                    if self.0.len() + character.len_utf8() > Error::MAX_MESSAGE {
                        return Err(fmt::Error);
                    }
                    self.0.push(character);
                }
                Ok(())
            }
        }
        let mut text = Bounded(String::new());
        if text.0.try_reserve_exact(Self::MAX_MESSAGE).is_ok() {
            let _cut_short = text.write_fmt(message);
        }
        Self { status, message: text.0 }
    }

    /// The class of the failure.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Names the argument, its value and what was expected.
    pub fn message(&self) -> &str {
        if self.message.is_empty() {
            "out of memory, even to describe a failure"
        } else {
            &self.message
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}

/// An [`Error`] from a [`Status`] variant's name and a format string.
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Status::$status, format_args!($($message)+))
    };
}

/// Formatting takes the addresses of a message's values. With copies of them taken here, the
/// originals can stay in registers while nothing is wrong.
#[cold]
#[inline(never)]
pub(crate) fn out_of_line(make: impl FnOnce() -> Error) -> Error {
    make()
}

/// Returns an invalid-argument error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => {
                let error = move || $crate::error::error!(InvalidArgument, $($message)+);
                return Err($crate::error::out_of_line(error));
            }
        }
    };
}

pub(crate) use {error, require};
