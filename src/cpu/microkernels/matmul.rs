//! Prefill's matrix product: a safe interface over the register tiles and the matrix instructions.

#[cfg(target_arch = "x86_64")]
use super::amx;
#[cfg(target_arch = "aarch64")]
use super::mmla;
use super::{Format, Instruction, register_tile};
use crate::simd::Vector;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx::{ROW_BYTES, SIDE, Tiles};
use crate::simd::dot::{DotI16, Fma};
use crate::simd::prefetch::PrefetchRange;

/// The side of a product whose words are broadcast: a tile of keys or values.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub words: &'a [f32],
    pub row_stride: usize,
    /// This is 1 or, for f32 alone, `row_stride` is.
    pub depth_stride: usize,
}

/// Runs of vectors, `stride` apart. A *micropanel* is one such run, with a query row in each lane.
pub struct Micropanels<S> {
    pub vectors: S,
    pub stride: usize,
}

/// `c[micropanel][row] (+)= Σ a[row][step] · b[micropanel][step]`, over `depth` steps.
#[derive(Clone, Copy)]
pub struct Shape {
    /// At most `TILE_WIDTH`.
    pub micropanels: usize,
    pub rows: usize,
    pub depth: usize,
    /// Only for float formats.
    pub accumulate: bool,
}

/// A product whose bounds were checked. Strides are in words for `a` and in vectors otherwise.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub shape: Shape,
    pub prefetches: &'a [PrefetchRange],
    pub a: *const f32,
    pub a_row: usize,
    pub a_step: usize,
    pub b: *const u8,
    pub b_stride: usize,
    pub c: *mut u8,
    pub c_stride: usize,
}

/// A thread's matrix products by one instruction.
pub struct Matmul<'a, V: Vector> {
    instruction: Instruction<V>,
    format: Format,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AMX has state"))]
    session: &'a Session,
}

/// The state that a thread's instructions need while it multiplies.
pub struct Session {
    #[cfg(target_arch = "x86_64")]
    tiles: Option<Tiles>,
}

impl Session {
    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(unused_variables, reason = "only AMX has state")
    )]
    pub fn begin<V: Vector>(instructions: [Instruction<V>; 2]) -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            tiles: instructions.into_iter().find_map(|instruction| match instruction {
                Instruction::AmxF32(amx)
                | Instruction::AmxBf16(amx)
                | Instruction::AmxInt8(amx) => Some(amx.configure()),
                _ => None,
            }),
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn tiles(&self) -> &Tiles {
        self.tiles.as_ref().expect("the session began with an instruction of AMX")
    }

    /// `instruction` is one that the session began with.
    pub fn matmul<V: Vector>(&self, instruction: Instruction<V>) -> Matmul<'_, V> {
        Matmul { instruction, format: instruction.format(), session: self }
    }
}

impl<V: Vector> Matmul<'_, V> {
    /// Integer formats leave i32 in `c`. `prefetches` are issued meanwhile.
    #[inline]
    pub fn multiply(
        &self,
        shape: Shape,
        a: Words,
        b: Micropanels<&[V]>,
        c: Micropanels<&mut [V]>,
        prefetches: &[PrefetchRange],
    ) {
        let Shape { micropanels, rows, depth, .. } = shape;
        assert!((1..=V::TILE_WIDTH).contains(&micropanels) && rows > 0 && depth > 0);
        assert!(rows.is_multiple_of(register_tile::ROW_MULTIPLE));
        assert!(a.depth_stride == 1 || a.row_stride == 1 && self.format == Format::F32);
        assert!((rows - 1) * a.row_stride + (depth - 1) * a.depth_stride < a.words.len());
        assert!((micropanels - 1) * b.stride + depth <= b.vectors.len());
        assert!((micropanels - 1) * c.stride + rows <= c.vectors.len());
        let product = Product {
            shape,
            prefetches,
            a: a.words.as_ptr(),
            a_row: a.row_stride,
            a_step: a.depth_stride,
            b: b.vectors.as_ptr().cast(),
            b_stride: b.stride,
            c: c.vectors.as_mut_ptr().cast(),
            c_stride: c.stride,
        };
        // SAFETY: the bounds and the multiples are checked above, and AMX's by `tiles`.
        unsafe {
            match self.instruction {
                Instruction::Fma => register_tile::multiply::<V, _>(Fma, &product),
                Instruction::Int16 => register_tile::multiply::<V, _>(DotI16, &product),
                Instruction::Int8(dot) => register_tile::multiply(dot, &product),
                Instruction::Bf16(dot) => register_tile::multiply(dot, &product),
                #[cfg(target_arch = "x86_64")]
                Instruction::AmxF32(_) => unreachable!("`amx_split` multiplies planes"),
                #[cfg(target_arch = "x86_64")]
                Instruction::AmxBf16(_) => amx::multiply::<false>(self.tiles(shape), &product),
                #[cfg(target_arch = "x86_64")]
                Instruction::AmxInt8(_) => amx::multiply::<true>(self.tiles(shape), &product),
                #[cfg(target_arch = "aarch64")]
                Instruction::Bfmmla(bfmmla) => mmla::multiply::<V>(bfmmla, &product),
                #[cfg(target_arch = "aarch64")]
                Instruction::Smmla(smmla) => mmla::multiply::<V>(smmla, &product),
            }
        }
    }

    /// The tile registers, once `shape` is known to be of whole tiles.
    #[cfg(target_arch = "x86_64")]
    fn tiles(&self, Shape { rows, depth, .. }: Shape) -> &Tiles {
        assert!(size_of::<V>() == ROW_BYTES);
        assert!(rows.is_multiple_of(amx::ROW_MULTIPLE) && depth.is_multiple_of(SIDE));
        self.session.tiles()
    }
}
