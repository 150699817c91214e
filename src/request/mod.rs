//! What callers ask for, before any of it is checked. docs/api.md has the full meaning.

mod append;
mod attention;
mod gradients;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::error::{Result, require};

pub use append::{Append, CacheWrite, Caches};
pub use attention::{Attention, Dropout, Operand, Precision};
pub use gradients::Gradients;

/// A builder method for each of these optional fields, under the field's name.
macro_rules! builders {
    ($($field:ident: $type:ty),+ $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field.into();
            self
        }
    )+};
}
pub(crate) use builders;

/// A context writes a request's outputs through a shared reference, so this keeps a second context
/// from running the request at the same time.
#[derive(Debug, Default)]
pub(crate) struct InUse(AtomicBool);

impl InUse {
    pub fn during<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Running<'a>(&'a AtomicBool);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.store(false, Release);
            }
        }
        require!(
            !self.0.swap(true, Acquire),
            "the request is running in another context; expected one writer of its outputs"
        );
        let _running = Running(&self.0);
        run()
    }
}
