//! With the `cuda` feature: instantiates the catalogue's kernels, compiles them and the `.cu` files
//! under `cuda/`, and gives Rust their images and their parameter structs. With `blas`: links
//! OpenBLAS.

#![allow(dead_code, reason = "the crate uses more of the shared files than this script does")]

#[path = "src/cuda/catalogue/mod.rs"]
mod catalogue;
#[path = "src/cuda/declaration.rs"]
mod declaration;
#[path = "src/feature.rs"]
mod feature;

#[path = "cuda/tools/fatbins.rs"]
mod fatbins;
#[path = "cuda/tools/index.rs"]
mod index;
#[path = "cuda/tools/instantiate.rs"]
mod instantiate;
#[path = "cuda/tools/mirror.rs"]
mod mirror;
#[path = "cuda/tools/toolkit.rs"]
mod toolkit;

use std::path::{Path, PathBuf};
use std::{env, fs};

use toolkit::Unit;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SOURCES: &str = "cuda";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Err(error) = build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    #[cfg(feature = "blas")]
    pkg_config::probe_library("openblas")?;
    if cfg!(feature = "cuda") { build_cuda() } else { Ok(()) }
}

fn build_cuda() -> Result<()> {
    println!("cargo::rerun-if-changed={SOURCES}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let compiler = fatbins::Compiler::find(&out)?;
    let mut files = Vec::new();
    list_files(Path::new(SOURCES), &mut files)?;
    files.sort();

    let mut params = String::new();
    for header in files.iter().filter(|file| file.ends_with("params.h")) {
        params += &mirror::translate(&fs::read_to_string(header)?)
            .map_err(|error| format!("{}: {error}", header.display()))?;
    }
    fs::write(out.join("params.rs"), params)?;

    let mut units = instantiate::units(&out, |_| true)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "cu"));
    for file in files {
        units.push(Unit::handwritten(file)?);
    }
    let images = compiler.compile_all(&units)?;
    Ok(fs::write(out.join("compiled.rs"), index::write(&units, &images, &compiler.toolkit))?)
}

fn list_files(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            list_files(&path, files)?;
        } else {
            files.push(path);
        }
    }
    Ok(())
}

/// A setting from the environment; changing it builds again.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}
