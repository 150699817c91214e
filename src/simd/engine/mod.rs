//! Matrix products on 32-bit words that hold one f32, two bf16 or i16, or four int8.
//!
//! An engine is a word format and the instruction that multiplies it. The kernels are written once,
//! against this interface; a new instruction is one more engine.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "aarch64")]
mod arm;
pub mod cache_rows;
pub mod dots;
pub mod many_rows;
pub mod short_rows;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ffi::CStr;
use std::marker::PhantomData;

use super::prefetch::Wish;
use super::stored::I8Pairs;
use super::{Vector, vectorised};
use crate::isa::Isa;
use dots::Dots;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    Bf16,
    /// int8 widened to 16 bits, for processors with no 8-bit dot product. Sums are i32.
    I16,
    /// Sums are i32. x86 wants one side unsigned, so there queries are offset by 128.
    I8 {
        query_offset: u8,
    },
}

impl Format {
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I16 | Self::I8 { .. })
    }

    /// The words that hold this many elements.
    pub fn words(self, elements: usize) -> usize {
        match self {
            Self::F32 => elements,
            Self::Bf16 | Self::I16 => elements.div_ceil(2),
            Self::I8 { .. } => elements.div_ceil(4),
        }
    }
}

/// One multiply-accumulate instruction.
pub trait Step<V> {
    /// It is two instructions, with a product between them.
    const NEEDS_A_REGISTER: bool = false;
    /// A word is one element, so a matrix can be read down its columns.
    const TAKES_COLUMNS: bool = false;

    /// Adds to each lane of `sum` the dot product of that lane's word in `key` and in `query`.
    fn step(sum: V, key: V, query: V) -> V;

    /// The sums as f32.
    #[inline(always)]
    fn to_floats(sum: V) -> V
    where
        V: Vector,
    {
        sum.ints_to_floats()
    }
}

pub struct Fma;

impl<V: Vector> Step<V> for Fma {
    const TAKES_COLUMNS: bool = true;

    #[inline(always)]
    fn step(sum: V, key: V, query: V) -> V {
        key.mul_add(query, sum)
    }

    #[inline(always)]
    fn to_floats(sum: V) -> V {
        sum
    }
}

struct DotI16;

impl<V: Vector> Step<V> for DotI16 {
    const NEEDS_A_REGISTER: bool = true;

    #[inline(always)]
    fn step(sum: V, key: V, query: V) -> V {
        sum.dot_i16(key, query)
    }
}

/// The side of a product whose words are broadcast: a tile of keys or values.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub words: &'a [f32],
    pub row_stride: usize,
    /// This is 1 or, for f32 alone, `row_stride` is.
    pub depth_stride: usize,
}

/// Runs of vectors, `stride` apart. A lane of a strip belongs to one query row.
pub struct Strips<S> {
    pub vectors: S,
    pub stride: usize,
}

/// `c[strip][row] (+)= Σ a[row][step] · b[strip][step]`, over `depth` steps.
#[derive(Clone, Copy)]
pub struct Shape {
    /// At most `TILE_WIDTH`.
    pub strips: usize,
    pub rows: usize,
    pub depth: usize,
    /// Only for float formats.
    pub accumulate: bool,
}

/// A product whose bounds were checked. Strides are in words for `a` and in vectors otherwise.
#[derive(Clone, Copy)]
struct Product<'a> {
    shape: Shape,
    wishes: &'a [Wish],
    a: *const f32,
    a_row: usize,
    a_step: usize,
    b: *const u8,
    b_strip: usize,
    c: *mut u8,
    c_strip: usize,
}

#[derive(Clone, Copy)]
pub struct Engine<V> {
    /// The wide kernel's name on this engine.
    pub name: &'static CStr,
    pub format: Format,
    /// A product's rows and depth are multiples of these.
    pub row_multiple: usize,
    pub depth_multiple: usize,
    /// The rows from which packing K and V for it beats the narrow kernel, as measured on x86.
    pub pays_from: usize,
    multiply: unsafe fn(&Product),
    /// Loads and releases the state that the instruction needs.
    session: Option<[unsafe fn(); 2]>,
    vector: PhantomData<V>,
}

impl<V: Vector> Engine<V> {
    fn on_vectors(name: &'static CStr, format: Format, multiply: unsafe fn(&Product)) -> Self {
        Self {
            name,
            format,
            row_multiple: tile::ROW_MULTIPLE,
            depth_multiple: 1,
            pays_from: match (format, V::LANES) {
                (Format::F32, 16) => 60,
                (Format::F32, _) => 24,
                _ => 28,
            },
            multiply,
            session: None,
            vector: PhantomData,
        }
    }

    /// Must be held by the thread that multiplies.
    pub fn session(&self) -> Session {
        // SAFETY: an engine exists only where its instructions do.
        Session(self.session.inspect(|[begin, _]| unsafe { begin() }).map(|[_, end]| end))
    }

    /// Integer formats leave i32 in `c`. The wishes are prefetched meanwhile.
    #[inline]
    pub fn multiply(
        &self,
        shape: Shape,
        a: Words,
        b: Strips<&[V]>,
        c: Strips<&mut [V]>,
        wishes: &[Wish],
    ) {
        let Shape { strips, rows, depth, .. } = shape;
        assert!((1..=V::TILE_WIDTH).contains(&strips) && rows > 0 && depth > 0);
        assert!((rows & (self.row_multiple - 1) | depth & (self.depth_multiple - 1)) == 0);
        assert!(a.depth_stride == 1 || a.row_stride == 1 && self.format == Format::F32);
        assert!((rows - 1) * a.row_stride + (depth - 1) * a.depth_stride < a.words.len());
        assert!((strips - 1) * b.stride + depth <= b.vectors.len());
        assert!((strips - 1) * c.stride + rows <= c.vectors.len());
        let product = Product {
            shape,
            wishes,
            a: a.words.as_ptr(),
            a_row: a.row_stride,
            a_step: a.depth_stride,
            b: b.vectors.as_ptr().cast(),
            b_strip: b.stride,
            c: c.vectors.as_mut_ptr().cast(),
            c_strip: c.stride,
        };
        // SAFETY: the bounds were just checked, and an engine exists only where its instructions do.
        unsafe { (self.multiply)(&product) }
    }
}

pub struct Session(Option<unsafe fn()>);

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: the engine began this session.
        self.0.inspect(|end| unsafe { end() });
    }
}

/// The best engine for each kind of input.
#[derive(Clone, Copy)]
pub struct Engines<V> {
    pub f32: Engine<V>,
    /// Without one, bf16 is widened to f32.
    pub bf16: Option<Engine<V>>,
    pub int8: Engine<V>,
    /// Dot products of stored int8 keys with queries in `int8.format`.
    pub int8_dots: unsafe fn(&Dots),
}

impl<V: Vector> Engines<V> {
    /// `V` is the vector type of `isa`.
    pub fn new(isa: Isa) -> Self {
        // SAFETY: each of these passes its caller's promise on.
        let mut engines = unsafe {
            Self {
                f32: Engine::on_vectors(c"cpu-wide-f32", Format::F32, |product| {
                    vectorised!(V, { tile::multiply::<V, Fma>(*product) })
                }),
                bf16: None,
                int8: Engine::on_vectors(c"cpu-wide-int16", Format::I16, |product| {
                    vectorised!(V, { tile::multiply::<V, DotI16>(*product) })
                }),
                int8_dots: |job| vectorised!(V, { dots::dots::<V, I8Pairs, DotI16>(*job) }),
            }
        };
        #[cfg(target_arch = "x86_64")]
        x86::upgrade(&mut engines, isa);
        #[cfg(target_arch = "aarch64")]
        arm::upgrade(&mut engines, isa);
        engines
    }
}

/// Makes `$step`, which needs `$features`, the int8 engine.
macro_rules! use_int8_step {
    ($engines:ident, $name:literal, $features:literal, $vector:ty, $step:ty, $query_offset:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn multiply(product: &Product) {
            // SAFETY: the caller's promise.
            unsafe { tile::multiply::<$vector, $step>(*product) }
        }
        #[target_feature(enable = $features)]
        unsafe fn dots(job: &dots::Dots) {
            // SAFETY: the caller's promise. Four stored int8 are a word as they are, like an f32.
            unsafe { dots::dots::<$vector, f32, $step>(*job) }
        }
        assert_eq!(size_of::<V>(), size_of::<$vector>());
        $engines.int8 =
            Engine::on_vectors($name, Format::I8 { query_offset: $query_offset }, multiply);
        $engines.int8_dots = dots;
    }};
}

use use_int8_step;
