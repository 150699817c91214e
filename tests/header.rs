//! The committed C header is what cbindgen makes of the source.

#![cfg(all(unix, target_arch = "x86_64"))]

use std::fs;
use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut builder = cbindgen::Builder::new().with_config(config);
    for module in ["types", "guard", "executorch", "general", "backward", "context"] {
        builder = builder.with_src(root.join(format!("src/ffi/{module}.rs")));
    }
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    // `Descriptor` is a transparent wrapper, which C is better off without.
    let generated = String::from_utf8(generated).unwrap();
    let declarations = generated.split("\n\n").filter(|block| !block.ends_with("*Descriptor;"));
    let header = declarations
        .collect::<Vec<_>>()
        .join("\n\n")
        .replace("Descriptor ", "const custom_sdpa_tensor *");

    let path = root.join("include/custom_sdpa.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let committed = fs::read_to_string(path).unwrap();
    assert!(committed == header, "stale: run `UPDATE_HEADER=1 cargo test --test header`");
}
