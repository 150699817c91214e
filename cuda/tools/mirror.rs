//! Translates a `params.h` into Rust, so that the host and the kernels share one definition.

use crate::Result;

pub fn translate(header: &str) -> Result<String> {
    let mut rust = String::new();
    for line in header.lines() {
        let code = line.split("//").next().unwrap_or_default().trim();
        let words: Vec<_> = code.trim_end_matches(';').split_whitespace().collect();
        rust += &match words[..] {
            ["}"] if code.ends_with(';') => "}\n".to_owned(),
            [] | ["}"] | ["namespace", ..] | ["#pragma" | "#include", ..] => continue,
            ["constexpr", ty, name, "=", value] => {
                let (name, ty) = (constant_name(name), rust_type(ty));
                format!("pub const {name}: {ty} = {value};\n")
            }
            ["struct", name, "{"] => format!(
                "#[repr(C)]\n#[derive(Clone, Copy, Debug, Default, PartialEq)]\npub struct {name} {{\n"
            ),
            [.., ty, name] if ty.ends_with('*') => format!("    pub {name}: u64,\n"),
            [ty, name] => format!("    pub {name}: {},\n", rust_type(ty)),
            _ => return Err(format!("cannot translate `{code}` into Rust").into()),
        };
    }
    Ok(rust)
}

fn rust_type(c_type: &str) -> &str {
    match c_type {
        "int32_t" => "i32",
        "uint32_t" => "u32",
        "int64_t" => "i64",
        "uint64_t" => "u64",
        "float" => "f32",
        other_struct => other_struct,
    }
}

/// `kTileKeys` becomes `TILE_KEYS`.
fn constant_name(name: &str) -> String {
    let mut result = String::new();
    for letter in name.chars().skip(1) {
        if letter.is_uppercase() && !result.is_empty() {
            result.push('_');
        }
        result.push(letter.to_ascii_uppercase());
    }
    result
}
