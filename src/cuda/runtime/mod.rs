//! The CUDA driver and what is held through it: contexts, loaded kernels and scratch memory.

// Each module uses only those above it.
pub mod compiled;
pub mod driver;

pub mod device;

pub mod context;

pub mod launch;

mod capture;

pub mod scratch;

pub mod pool;
