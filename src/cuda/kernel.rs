//! Joins the catalogue's declarations to the functions that the build compiled from them.

use super::catalogue::families;
use super::declaration::{Block, Family, Template, Tile, Types};
use super::params::Params;
use super::runtime::compiled::{CATALOGUE, Function};

/// One attention kernel.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub family: &'static Family,
    pub types: Types,
    pub tile: &'static Tile,
    pub function: Function,
}

impl Kernel {
    /// Of a kernel whose template is a class.
    pub fn block(&self) -> Block {
        match self.family.template {
            Template::Class(class) => (class.block)(self.types, self.tile),
            _ => unreachable!("other templates' blocks are sized by their planners"),
        }
    }
}

/// A family's kernels for one choice of types: one for each tile.
#[derive(Clone, Copy)]
pub struct Variant {
    pub family: &'static Family,
    pub types: Types,
    functions: &'static [Function],
}

impl Variant {
    /// Those of the families that `wanted` accepts, cheapest first.
    pub fn of_families(wanted: impl Fn(&Family) -> bool) -> impl Iterator<Item = Self> {
        let wanted = families().zip(CATALOGUE).filter(move |(family, _)| wanted(family));
        wanted.flat_map(|(family, functions)| {
            let each = family.types.iter().zip(*functions);
            each.map(move |(&types, &functions)| Self { family, types, functions })
        })
    }

    /// In order of head size.
    pub fn kernels(self) -> impl Iterator<Item = Kernel> + Clone {
        let Self { family, types, functions } = self;
        let each = family.tiles.iter().zip(functions);
        each.map(move |(tile, &function)| Kernel { family, types, tile, function })
    }

    /// The kernels that take the call's head sizes, those with the least padding first.
    pub fn kernels_for(self, params: &Params) -> impl Iterator<Item = Kernel> + Clone {
        let (key_dim, value_dim) = (params.key_dim as usize, params.value_dim as usize);
        self.kernels().filter(move |Kernel { family, tile, .. }| match family.pads_heads {
            true => key_dim <= tile.key_dim && value_dim <= tile.value_dim,
            false => key_dim == tile.key_dim && value_dim == tile.value_dim,
        })
    }
}
