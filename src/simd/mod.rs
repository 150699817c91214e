//! One small vector trait, with a file for each instruction set.
//!
//! A vector's methods are safe to call, yet sound only on a processor that has its instructions.
//! The vector types are therefore private, and generic code gets one only from [`dispatch`], which
//! takes an [`Isa`] as proof. Instructions beyond a vector's own have tokens: see [`dot`].

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod blocks;
pub mod dot;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod mmla;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
pub mod planes;
mod portable;
pub mod prefetch;
pub mod rows;
pub mod stored;

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

use crate::isa::{Isa, Path};
use dot::Extension;

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// Adding this, 1.5 × 2^23, rounds to an integer and leaves it in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// The byte shuffle that transposes four words.
#[cfg(target_arch = "x86_64")]
const TRANSPOSE_BYTES: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// Lanes of 32 bits: f32, unless a method says that they hold packed integers.
pub trait Vector:
    Pod
    + Send
    + Sync
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const LANES: usize = size_of::<Self>() / 4;
    const REGISTERS: usize;
    /// The width of a matrix product's register tile, in vectors.
    const TILE_WIDTH: usize = Self::REGISTERS / 8;
    /// Whether speed on these vectors is worth a copy of a kernel for each stored type and row count.
    const SPECIALIZES: bool = true;

    /// The dot product of four int8 a lane, which some processors with these vectors have.
    type Int8Dot: Extension<Self>;
    /// The same for 4-bit codes alone, on processors that lack it.
    type Maddubs: Extension<Self>;
    /// The dot product of two bf16 a lane, likewise.
    type Bf16Dot: Extension<Self>;

    /// Runs `kernel` compiled for this instruction set. The closure, and whatever it calls with
    /// vectors, must be `#[inline(always)]`.
    fn run<R>(kernel: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Either operand where one is NaN.
    fn max(self, other: Self) -> Self;
    /// `if self < limit { then } else { otherwise }`, lane by lane.
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;
    fn any_below(self, limit: Self) -> bool;
    /// Bit `i` says whether lane `i` is below `limit`'s.
    fn lanes_below(self, limit: Self) -> u32;
    fn max_lane(self) -> f32;
    /// The sum of each vector's lanes.
    fn sums(vectors: [Self; 4]) -> [f32; 4];
    /// A *quad* is four neighbouring lanes. Lane `i` of each quad is that quad's sum in
    /// `vectors[i]`.
    fn quad_sums(vectors: [Self; 4]) -> Self;
    /// Alternates the lanes of two vectors: first their low halves, then their high halves.
    fn zip(self, other: Self) -> (Self, Self);
    /// `2^floor(self) * on_unit(self - floor(self))`, for `self` below 128. Keeps NaN, and gives 0
    /// from -127 down.
    fn exp2_by(self, on_unit: impl FnOnce(Self) -> Self) -> Self;

    /// Converts lanes that hold i32.
    fn ints_to_floats(self) -> Self;
    /// Adds to each i32 lane the two products of the i16 pairs in that lane of `a` and `b`.
    fn dot_i16(self, a: Self, b: Self) -> Self;

    /// # Safety
    /// For each of these, `LANES` elements are in bounds. They need no alignment.
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    unsafe fn load_i8(from: *const u8) -> Self;
    unsafe fn load_e4m3(from: *const u8) -> Self;
    /// Here an element is two int8, which become the i16 pair of a lane.
    unsafe fn load_i8_pairs(from: *const u8) -> Self;
    unsafe fn store_f16(self, to: *mut u8);
    unsafe fn store_bf16(self, to: *mut u8);

    /// `(nibble - 8) * scale`, for the nibbles from bit `shift` on of `LANES` bytes.
    ///
    /// # Safety
    /// The bytes are in bounds.
    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32, scale: Self) -> Self {
        let mut codes = Self::zero();
        for (i, code) in
            bytemuck::cast_slice_mut(std::slice::from_mut(&mut codes)).iter_mut().enumerate()
        {
            // SAFETY: the caller's promise.
            *code = (i32::from(unsafe { *from.add(i) }) >> shift & 15) - 8;
        }
        codes.ints_to_floats() * scale
    }

    /// Fills quad `i` with the 16 bytes at `from[i]`.
    ///
    /// # Safety
    /// The bytes are in bounds, for as many quads as the vector has.
    #[inline(always)]
    unsafe fn load_quads(from: [*const u8; 4]) -> Self {
        const { assert!(Self::LANES == 4) };
        // SAFETY: the caller's promise.
        unsafe { from[0].cast::<Self>().read_unaligned() }
    }

    /// [`Self::load_quads`], and the same 16 bytes further on.
    ///
    /// # Safety
    /// As for both loads.
    #[inline(always)]
    unsafe fn load_two_quads(from: [*const u8; 4]) -> [Self; 2] {
        // SAFETY: the caller's promise.
        unsafe { [Self::load_quads(from), Self::load_quads(advance(from, 16))] }
    }

    /// Fills lane `i` with byte `i` of each of four rows.
    ///
    /// # Safety
    /// `LANES` bytes of each row are in bounds.
    #[inline(always)]
    unsafe fn load_byte_columns(rows: [*const u8; 4]) -> Self {
        let mut columns = Self::zero();
        for (i, byte) in bytemuck::bytes_of_mut(&mut columns).iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *byte = unsafe { *rows[i % 4].add(i / 4) };
        }
        columns
    }

    /// [`Self::load_byte_columns`], and the same `LANES` bytes further on.
    ///
    /// # Safety
    /// As for both loads.
    #[inline(always)]
    unsafe fn load_two_byte_columns(rows: [*const u8; 4]) -> [Self; 2] {
        let later = advance(rows, Self::LANES);
        // SAFETY: the caller's promise.
        unsafe { [Self::load_byte_columns(rows), Self::load_byte_columns(later)] }
    }

    /// Transposes the square of 4 × 4 lanes that each quad makes across the vectors.
    #[inline(always)]
    fn transpose_quads([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        const { assert!(Self::LANES == 4) };
        let ((ac_low, ac_high), (bd_low, bd_high)) = (a.zip(c), b.zip(d));
        let (low, high) = (ac_low.zip(bd_low), ac_high.zip(bd_high));
        [low.0, low.1, high.0, high.1]
    }

    /// Has the compiler compute this before it starts any later load, for which a tile that fills
    /// the registers has no room.
    #[inline(always)]
    fn before_later_loads(self) -> Self {
        self
    }

    /// Moves one byte of each lane to its top, and zeroes the rest.
    #[inline(always)]
    fn top_byte(self, byte: usize) -> Self {
        self.map_bits(|word| word << (24 - 8 * byte) & 0xff00_0000)
    }

    /// Applies a few integer operations to each lane, which the compiler makes vector instructions.
    #[inline(always)]
    fn map_bits(mut self, map: impl Fn(u32) -> u32) -> Self {
        for lane in bytemuck::cast_slice_mut(std::slice::from_mut(&mut self)) {
            *lane = map(*lane);
        }
        self
    }

    /// [`Self::map_bits`], on the lanes of two vectors.
    #[inline(always)]
    fn zip_bits(mut self, other: Self, map: impl Fn(u32, u32) -> u32) -> Self {
        let others: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&other));
        for (lane, &other) in
            bytemuck::cast_slice_mut(std::slice::from_mut(&mut self)).iter_mut().zip(others)
        {
            *lane = map(*lane, other);
        }
        self
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::zeroed()
    }

    #[inline(always)]
    fn splat_quad(quad: [f32; 4]) -> Self {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(
            &[quad; MAX_LANES / 4][..Self::LANES / 4],
        ))
    }

    /// `if self.is_finite() { then } else { otherwise }`, lane by lane.
    #[inline(always)]
    fn if_finite(self, then: Self, otherwise: Self) -> Self {
        (self * Self::zero()).if_below(Self::splat(1.0), then, otherwise)
    }

    /// 0, 1, 2, …
    #[inline(always)]
    fn lane_numbers() -> Self {
        let numbers: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&numbers[..Self::LANES]))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        Self::sums([self; 4])[0]
    }

    /// Widens the two bf16 of each lane: the low halves, and the high ones.
    #[inline(always)]
    fn unpack_bf16(self) -> [Self; 2] {
        [self.map_bits(|word| word << 16), self.map_bits(|word| word & 0xffff_0000)]
    }

    /// Rounds two vectors to bf16 and packs them lane by lane, `self` in the low halves. Ties
    /// round away from zero and a NaN may be lost.
    #[inline(always)]
    fn pack_bf16(self, high: Self) -> Self {
        self.zip_bits(high, |low, high| {
            low.wrapping_add(0x8000) >> 16 | high.wrapping_add(0x8000) & 0xffff_0000
        })
    }
}

/// A closure that is generic over the vector type.
pub trait WithVector {
    type Output;

    fn call<V: Vector>(self) -> Self::Output;
}

/// Calls `body` with the vector type of `isa`.
pub fn dispatch<B: WithVector>(isa: Isa, body: B) -> B::Output {
    match isa.path() {
        #[cfg(target_arch = "x86_64")]
        Path::Avx2 | Path::Avx2Vnni => body.call::<avx2::Avx2>(),
        #[cfg(target_arch = "x86_64")]
        Path::Avx512 | Path::Avx512Vnni | Path::Avx512Bf16 | Path::Amx => {
            body.call::<avx512::Avx512>()
        }
        #[cfg(target_arch = "aarch64")]
        Path::Neon | Path::NeonDotprod | Path::NeonI8mm | Path::NeonBf16 => {
            body.call::<neon::Neon>()
        }
        _ => body.call::<portable::Portable>(),
    }
}

/// `V::run` on a block.
macro_rules! vectorized {
    ($vector:ty, $body:block) => {
        <$vector as $crate::simd::Vector>::run(
            #[inline(always)]
            move || $body,
        )
    };
}

/// The four operators of a vector type, from its instruction set's functions.
macro_rules! operators {
    ($vector:ty: $add:path, $sub:path, $mul:path, $div:path) => {
        $crate::simd::operators!($vector, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    ($vector:ty, $($operator:ident $method:ident $function:path),+) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;
            #[inline(always)]
            #[allow(unused_unsafe, reason = "the portable functions are safe")]
            fn $method(self, other: Self) -> Self {
                // SAFETY: only `dispatch` hands out this type.
                Self(unsafe { $function(self.0, other.0) })
            }
        }
    )+};
}

use operators;
pub(crate) use vectorized;

/// Stops the compiler from rewriting the loop around it: into a call to `memcpy`, into wider
/// vectors, or with a running pointer for each address.
#[inline(always)]
pub fn keep_the_loop() {
    // SAFETY: no instructions.
    unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
}

/// Stops the compiler from adding this pointer's terms to each offset from it anew.
#[inline(always)]
#[allow(clippy::pointers_in_nomem_asm_block, reason = "it reads nothing")]
pub fn in_a_register<T>(mut pointer: *const T) -> *const T {
    // SAFETY: no instructions.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}

/// Each address, `bytes` further on.
#[inline(always)]
pub fn advance([a, b, c, d]: [*const u8; 4], bytes: usize) -> [*const u8; 4] {
    [a.wrapping_add(bytes), b.wrapping_add(bytes), c.wrapping_add(bytes), d.wrapping_add(bytes)]
}

pub fn floats<V: Vector>(vectors: &[V]) -> &[f32] {
    bytemuck::cast_slice(vectors)
}

pub fn floats_mut<V: Vector>(vectors: &mut [V]) -> &mut [f32] {
    bytemuck::cast_slice_mut(vectors)
}

/// A bit for each lane, set if that lane is infinite or NaN in any of the vectors.
#[inline(always)]
pub fn non_finite_lanes<V: Vector>(vectors: &[V]) -> u32 {
    // A finite number times 0 is 0, and any other is NaN. Four chains hide the latency.
    let (mut zeros, (fours, rest)) = ([V::zero(); 4], vectors.as_chunks::<4>());
    for four in fours {
        for i in 0..4 {
            zeros[i] = four[i].mul_add(V::zero(), zeros[i]);
        }
    }
    for vector in rest {
        zeros[0] = vector.mul_add(V::zero(), zeros[0]);
    }
    let zeros = (zeros[0] + zeros[1]) + (zeros[2] + zeros[3]);
    zeros.lanes_below(V::splat(1.0)) ^ ((1 << V::LANES) - 1)
}

/// Transposes a square of `LANES` vectors, which `get` reads and `put` writes.
#[inline(always)]
pub fn transpose<V: Vector>(get: impl Fn(usize) -> V, mut put: impl FnMut(usize, V)) {
    #[inline(always)]
    fn shuffle<V: Vector>(square: [V; MAX_LANES]) -> [V; MAX_LANES] {
        let mut next = square;
        for i in 0..V::LANES / 2 {
            (next[2 * i], next[2 * i + 1]) = square[i].zip(square[i + V::LANES / 2]);
        }
        next
    }
    let mut square = [V::zero(); MAX_LANES];
    for (i, vector) in square.iter_mut().enumerate().take(V::LANES) {
        *vector = get(i);
    }
    // A perfect shuffle rotates the bits of an element's (row, column) index by one.
    square = shuffle(shuffle(square));
    if V::LANES >= 8 {
        square = shuffle(square);
    }
    if V::LANES >= 16 {
        square = shuffle(square);
    }
    for (i, &vector) in square.iter().enumerate().take(V::LANES) {
        put(i, vector);
    }
}
