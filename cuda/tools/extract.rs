//! Usage: extract FOLDER TEXT. Writes out the kernels whose names contain TEXT, and prints the path
//! of each unit. scripts/compile-kernel builds and runs this.

#![allow(dead_code, reason = "the build script uses more of the shared files")]

#[path = "../../src/cuda/catalogue/mod.rs"]
mod catalogue;
#[path = "../../src/cuda/declaration.rs"]
mod declaration;
#[path = "../../src/feature.rs"]
mod feature;
mod instantiate;
mod toolkit;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, folder, text] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected a folder and a part of a kernel's name".into());
    };
    let units = instantiate::units(folder.as_ref(), |name| name.contains(text))?;
    if units.is_empty() {
        return Err(format!("no kernel's name contains `{text}`").into());
    }
    for unit in units {
        println!("{}", unit.source.display());
    }
    Ok(())
}
