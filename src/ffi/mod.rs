//! The C ABI. include/custom_sdpa.h is generated from these files, comments included.

#![allow(non_camel_case_types, reason = "these are the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the header's preamble covers every function")]

mod backward;
mod context;
mod executorch;
mod general;
mod guard;
mod types;
