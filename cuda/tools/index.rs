//! Writes the Rust that embeds the images and says which of them holds each kernel.

use std::path::PathBuf;

use crate::catalogue::families;
use crate::instantiate::kernel_name;
use crate::toolkit::{Toolkit, Unit};

/// `images` has one for each unit. See src/cuda/runtime/compiled.rs for what this defines.
pub fn write(units: &[Unit], images: &[PathBuf], toolkit: &Toolkit) -> String {
    let Toolkit { version, architectures } = toolkit;
    let mut rust = format!(
        "pub const NVCC_VERSION: (u32, u32) = {version:?};\n\
         pub const ARCHITECTURES: &[u32] = &{architectures:?};\n\
         pub static IMAGES: [&Aligned<[u8]>; {}] = {};\n",
        images.len(),
        array(images.iter().map(|image| format!("&Aligned(*include_bytes!({image:?}))")))
    );

    let mut count = 0;
    for (image, unit) in units.iter().enumerate() {
        for name in &unit.kernels {
            rust += &format!(
                "pub const {}: Function = \
                 Function {{ name: c\"{name}\", image: {image}, index: {count} }};\n",
                name.to_uppercase()
            );
            count += 1;
        }
    }
    rust += &format!("pub const FUNCTION_COUNT: usize = {count};\n");

    let by_family = families().map(|family| {
        let by_types = family.types.iter().map(|&types| {
            let names = family.tiles.iter().map(|tile| kernel_name(family, types, tile));
            format!("&{}", array(names.map(|name| name.to_uppercase())))
        });
        format!("&{}", array(by_types))
    });
    rust + &format!("pub static CATALOGUE: &[&[&[Function]]] = &{};\n", array(by_family))
}

fn array(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(", "))
}
