//! Tests that walk the catalogue. Only those in `on_gpu` need a GPU.

mod build;
mod case;
mod coverage;
mod manual;
mod on_gpu;
mod reference;
mod selection;
