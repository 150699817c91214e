//! The table of kernels in docs/cuda.md is the catalogue's.

use crate::cuda::catalogue::families;
use crate::cuda::convert::CONVERTIBLE;
use crate::cuda::declaration::{Family, Tile, Types};
use crate::feature::{Feature, Features};

const BEGIN: &str =
    "<!-- From the catalogue: UPDATE_MANUAL=1 cargo test --features cuda manual -->\n";
const END: &str = "<!-- End of the catalogue -->\n";

fn row(family: &Family, common: Features) -> String {
    let types = family.types.iter().map(|types| match types {
        Types::Float(float) => format!("{float:?}"),
        Types::Widened(float) => format!("widened to {float:?}"),
        Types::Blocks(float) => format!("{float:?} on blocks"),
        Types::ByteCache { out, cache } => format!("{out:?} on {cache:?}"),
        Types::Quantized { qk, pv } => format!("{qk:?} and {pv:?} products"),
    });
    let heads = |tile: &Tile| (tile.key_dim, tile.value_dim);
    let tiles = family.tiles.chunk_by(|a, b| heads(a) == heads(b)).map(|tiles| {
        let size = match heads(&tiles[0]) {
            (key, value) if key == value => key.to_string(),
            (key, value) => format!("{key}/{value}"),
        };
        let shapes: Vec<_> =
            tiles.iter().map(|tile| format!("{}×{}", tile.rows, tile.keys)).collect();
        format!("{}{size} ({})", if family.pads_heads { "" } else { "exactly " }, shapes.join(", "))
    });
    let all = Features::NONE.with(Feature::ALL).with(Feature::OF_CUDA).outside(CONVERTIBLE);
    let (more, lacks) = (family.supports.outside(common), all.outside(family.supports));
    let supports = match lacks.iter().count() {
        0 => "everything".to_owned(),
        count if count < more.iter().count() => format!("everything but {}", list(lacks)),
        _ => list(more),
    };
    format!(
        "| `{}` | {} | {} | {supports} |\n",
        family.name,
        types.collect::<Vec<_>>().join(", ").to_lowercase(),
        tiles.collect::<Vec<_>>().join(", ")
    )
}

fn list(features: Features) -> String {
    features.iter().map(Feature::name).collect::<Vec<_>>().join("; ")
}

fn table() -> String {
    let common = families().map(|family| family.supports);
    let common = common.reduce(|a, b| a.outside(a.outside(b))).unwrap();
    let rows: String = families().map(|family| row(family, common)).collect();
    format!(
        "\nEvery family supports {}.\n\n\
         | Family | Types | Head sizes (rows × keys) | Also supports |\n|---|---|---|---|\n{rows}\n",
        list(common)
    )
}

#[test]
fn the_manual_lists_the_catalogue() {
    let manual = include_str!("../../../docs/cuda.md");
    let (before, rest) = manual.split_once(BEGIN).unwrap();
    let (listed, after) = rest.split_once(END).unwrap();
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cuda.md");
        return std::fs::write(path, [before, BEGIN, &table(), END, after].concat()).unwrap();
    }
    assert!(listed == table(), "docs/cuda.md is out of date; run this with UPDATE_MANUAL=1");
}
