//! Writes the catalogue's kernels out as CUDA translation units.

use std::path::Path;
use std::{fs, io};

use crate::catalogue::families;
use crate::declaration::{
    Architecture, Class, Family, Phase, Sm90Family, Template, Tile, Type, Types,
};
use crate::toolkit::{Chips, Unit};

/// The name of a kernel's `__global__` function.
pub fn kernel_name(family: &Family, types: Types, tile: &Tile) -> String {
    let types = match types {
        Types::Float(float) | Types::Blocks(float) | Types::Widened(float) => lower(float),
        Types::ByteCache { out: first, cache: second }
        | Types::Quantized { qk: first, pv: second } => lower(first) + "_" + &lower(second),
    };
    let Tile { key_dim, value_dim, rows, keys, .. } = tile;
    format!("{}_{types}_d{key_dim}_v{value_dim}_m{rows}_n{keys}", family.name)
}

/// Writes a unit into `folder` for each family and output type, with the kernels whose names are
/// `wanted`. An edit then recompiles only its own families, and a program loads only its own type.
pub fn units(folder: &Path, wanted: impl Fn(&str) -> bool) -> io::Result<Vec<Unit>> {
    let mut units: Vec<(Unit, String)> = Vec::new();
    for family in families() {
        for (&types, tile) in
            family.types.iter().flat_map(|types| family.tiles.iter().map(move |tile| (types, tile)))
        {
            let name = kernel_name(family, types, tile);
            if !wanted(&name) {
                continue;
            }
            let source = folder.join(file_name(family, types));
            let index = units.iter().position(|(unit, _)| unit.source == source);
            let index = index.unwrap_or_else(|| {
                let chips = chips(family.template, types);
                let include = format!("#include \"{}\"\n", header(family.template, types));
                units.push((Unit { source, chips, kernels: Vec::new() }, include));
                units.len() - 1
            });
            let (unit, text) = &mut units[index];
            *text += &definition(&name, family.template, types, tile);
            unit.kernels.push(name);
        }
    }
    units.into_iter().map(|(unit, text)| fs::write(&unit.source, text).map(|()| unit)).collect()
}

fn chips(template: Template, types: Types) -> Chips {
    match (template.architecture(), template.phase(), template, types) {
        (Architecture::Sm90, ..) => Chips::Hopper,
        (.., Template::Sm80BasePrefill, Types::Float(_)) => Chips::Listed,
        // The large prefill kernels run too long to miss programmatic dependent launch.
        (_, Phase::Prefill, ..) => Chips::ListedAsOldest,
        _ => Chips::Listed,
    }
}

fn file_name(family: &Family, types: Types) -> String {
    match types {
        Types::Float(out)
        | Types::Blocks(out)
        | Types::Widened(out)
        | Types::ByteCache { out, .. } => {
            format!("{}_{}.cu", family.name, lower(out))
        }
        Types::Quantized { .. } => format!("{}.cu", family.name),
    }
}

fn header(template: Template, types: Types) -> &'static str {
    match (template, types) {
        (Template::Sm90Prefill(_), _) => "sm90/kernel.cuh",
        (Template::Sm80BasePrefill, Types::Quantized { .. }) => "sm80/prefill_int8.cuh",
        (Template::Sm80BasePrefill, _) => "sm80/prefill_base.cuh",
        (Template::Sm80Prefill, _) => "sm80/prefill.cuh",
        (Template::Sm80BaseDecode { .. }, _) => "sm80/decode_base.cuh",
        (Template::Sm80BlockDecode, _) => "sm80/decode_blocks.cuh",
        (Template::Sm80Decode, _) => "sm80/decode.cuh",
        (Template::Class(class), _) => class.header,
    }
}

fn definition(name: &str, template: Template, types: Types, tile: &Tile) -> String {
    let global = |bounds: &str, parameters: &[&str], body: String| {
        let parameters: Vec<_> =
            parameters.iter().map(|each| format!("const __grid_constant__ {each}")).collect();
        let namespace = match template.architecture() {
            Architecture::Sm80 => "sdpa",
            Architecture::Sm90 => "sdpa::hopper",
        };
        format!(
            "\nnamespace {namespace} {{\n\
             extern \"C\" __global__ void __launch_bounds__({bounds}) {name}({}) {{\n{body}\n}}\n}}\n",
            parameters.join(", ")
        )
    };
    let prefill = |parameters: &[&str], call: &str| {
        global(
            &format!("32 * kPrefillWarps * {}", tile.sm80_slices(template)),
            parameters,
            sm80_shape(template, types, tile) + call,
        )
    };
    let decode = |bounds: &str, function: &str| {
        let call = format!(
            "extern __shared__ __align__(128) char shared[];\n{function}(p, t, split, shared);"
        );
        global(
            bounds,
            &["Params p", "Tiling t", "Split split"],
            sm80_shape(template, types, tile) + &call,
        )
    };
    match (template, types) {
        (Template::Sm90Prefill(family), _) => global(
            &format!("{}, 1", tile.sm90_threads(family)),
            &["Call call"],
            sm90_config(family, types, tile) + "attend<C>(call);",
        ),
        (Template::Sm80BasePrefill, Types::Quantized { .. }) => {
            prefill(&["Params p", "Tiling t", "Quantized z"], "int8_prefill<S>(p, t, z);")
        }
        (Template::Sm80BasePrefill, _) => {
            prefill(&["Params p", "Tiling t"], "base_prefill<S>(p, t);")
        }
        (Template::Sm80Prefill, _) => prefill(&["Params p", "Tiling t"], "prefill<S>(p, t);"),
        (Template::Sm80BaseDecode { multi_token }, _) => {
            decode("32 * kBaseDecodeWarps, 2", &format!("base_decode<S, {multi_token}>"))
        }
        (Template::Sm80BlockDecode, _) => {
            decode(&format!("{}, 1", 32 * tile.block_decode_warps(types)), "block_decode<S>")
        }
        (Template::Sm80Decode, _) => decode("32 * kMaxDecodeWarps", "decode<S>"),
        (Template::Class(class), _) => class_definition(name, class, types, tile),
    }
}

fn class_definition(name: &str, class: &Class, types: Types, tile: &Tile) -> String {
    let elements = match types {
        Types::Float(float) | Types::Blocks(float) | Types::Widened(float) => vec![float],
        Types::ByteCache { out: first, cache: second }
        | Types::Quantized { qk: first, pv: second } => vec![first, second],
    };
    let sizes = [tile.key_dim, tile.value_dim, tile.rows, tile.keys, tile.stages];
    let arguments: Vec<_> = (elements.into_iter().map(|each| cpp_type(each).to_owned()))
        .chain(sizes.map(|size| size.to_string()))
        .chain(class.options.iter().map(|&option| option.to_owned()))
        .collect();
    let (kernel, block) = (format!("{name}_class"), (class.block)(types, tile));
    format!(
        "\nnamespace sdpa {{\nusing {kernel} = {}<{}>;\n{}{}\
         extern \"C\" __global__ void __launch_bounds__({kernel}::kThreads, {kernel}::kBlocksPerSm) \
         {name}(const __grid_constant__ {kernel}::Argument argument) {{\n\
         {kernel}::run(argument);\n}}\n}}\n",
        class.name,
        arguments.join(", "),
        assertion(&format!("{kernel}::kThreads"), block.threads),
        assertion(&format!("{kernel}::kSharedBytes"), block.shared_bytes),
    )
}

/// Defines `C`, and asserts what the host assumes of it.
fn sm90_config(family: Sm90Family, types: Types, tile: &Tile) -> String {
    let [_, key, value] = types.in_shared_memory().map(cpp_type);
    let Tile { key_dim, value_dim, rows, keys, stages, .. } = *tile;
    format!(
        "using C = Config<{key}, {value}, {key_dim}, {value_dim}, {rows}, {keys}, k{family:?}Family>;\n"
    ) + &assertion("C::kThreads", tile.sm90_threads(family))
        + &assertion("C::kStages", stages)
}

/// Defines `S`, and asserts the sizes from which the host works out a block's shared memory.
fn sm80_shape(template: Template, types: Types, tile: &Tile) -> String {
    let (float, cache, rows_of_k) = match types {
        Types::Float(float) | Types::Widened(float) => (float, float, "S"),
        Types::Blocks(float) => return block_shape(float, tile),
        Types::ByteCache { out, cache } => (out, cache, "S"),
        Types::Quantized { pv, .. } => (pv, pv, "Int8Operands<S>"),
    };
    let Tile { key_dim, value_dim, rows, keys, stages, .. } = *tile;
    let [query_bytes, key_bytes, value_bytes] = tile.sm80_row_bytes(types);
    let mut text = format!(
        "using S = Shape<{}, {key_dim}, {rows}, {keys}, {stages}, k{cache:?}, {value_dim}, {}>;\n",
        cpp_type(float),
        tile.sm80_slices(template)
    );
    if !matches!(types, Types::Quantized { .. }) {
        text += &assertion("S::kQueryBytes", query_bytes);
    }
    text + &assertion(&format!("{rows_of_k}::kKeyBytes"), key_bytes)
        + &assertion("S::kValueBytes", value_bytes)
        + &assertion("S::kWide", tile.is_wide().into())
}

fn block_shape(float: Type, tile: &Tile) -> String {
    format!("using S = BlockShape<{}, {}>;\n", cpp_type(float), tile.key_dim)
        + &assertion("kBlockDecodeRows", tile.rows)
        + &assertion("S::kKeys", tile.keys)
        + &assertion("S::kStages", tile.stages)
        + &assertion("sizeof(BlockMetadata<S>)", tile.block_metadata_bytes())
}

fn assertion(expression: &str, value: usize) -> String {
    format!("static_assert({expression} == {value}, \"as the catalogue in src/cuda declares\");\n")
}

fn cpp_type(element: Type) -> &'static str {
    match element {
        Type::F32 => "f32",
        Type::F16 => "f16",
        Type::Bf16 => "bf16",
        Type::Half => "AnyHalf",
        Type::Int8 => "int8_t",
        Type::Fp8 => "Fp8",
    }
}

fn lower(element: Type) -> String {
    format!("{element:?}").to_lowercase()
}
