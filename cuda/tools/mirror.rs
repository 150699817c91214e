//! Translates a `params.h` into Rust, so that the host and the kernels share one definition.

use crate::Result;

pub fn translate(header: &str) -> Result<String> {
    let lines = header.lines().filter(|line| !line.starts_with('#'));
    let code: Vec<_> = lines.filter_map(|line| line.split("//").next()).collect();
    let mut rust = String::new();
    for statement in code.join(" ").split_inclusive([';', '{']) {
        let words: Vec<_> = statement.trim_end_matches(';').split_whitespace().collect();
        rust += &match words[..] {
            ["}"] if statement.ends_with(';') => "}\n".to_owned(),
            [] | ["}"] | ["namespace", _, "{"] => continue,
            ["constexpr", ty, name, "=", value] => {
                let (name, ty) = (constant_name(name), rust_type(ty));
                format!("pub const {name}: {ty} = {value};\n")
            }
            ["struct", name, "{"] => format!(
                "#[repr(C)]\n#[derive(Clone, Copy, Debug, Default, PartialEq)]\npub struct {name} {{\n"
            ),
            [.., ty, name] if ty.ends_with('*') => format!("    pub {name}: u64,\n"),
            [ty, name] => match name.trim_end_matches(']').split_once('[') {
                Some((name, length)) => {
                    let (ty, length) = (rust_type(ty), constant_name(length));
                    format!("    pub {name}: [{ty}; {length} as usize],\n")
                }
                None => format!("    pub {name}: {},\n", rust_type(ty)),
            },
            _ => return Err(format!("cannot translate `{}` into Rust", statement.trim()).into()),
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
        "CUtensorMap" => "TensorMap",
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
