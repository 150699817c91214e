//! Plain Rust, four lanes wide so that the compiler can use what the baseline target has.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use half::{bf16, f16};

use super::dot::Absent;
use super::{Vector, operators};

type Lanes = [f32; 4];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Portable(Lanes);

macro_rules! lanewise {
    ($($name:ident $operator:tt),+) => {$(
        #[inline(always)]
        fn $name(a: Lanes, b: Lanes) -> Lanes {
            // SAFETY: no instructions. It keeps loops over these from being vectorised a second time.
            unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
            from_fn(|i| a[i] $operator b[i])
        }
    )+};
}

lanewise!(add +, sub -, mul *, div /);
operators!(Portable: add, sub, mul, div);

impl Portable {
    #[inline(always)]
    unsafe fn load<T: Copy>(from: *const u8, widen: impl Fn(T) -> f32) -> Self {
        // SAFETY: the promise of every load.
        let elements = unsafe { from.cast::<[T; 4]>().read_unaligned() };
        Self(from_fn(|i| widen(elements[i])))
    }
}

/// Without branches, so that four lanes become a few vector instructions.
#[inline(always)]
fn widen_f16(bits: u32) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    let magnitude = (bits & 0x7fff) as i32;
    let normal = ((magnitude as u32) << 13) + if magnitude < 0x7c00 { REBIAS } else { 2 * REBIAS };
    let subnormal = (magnitude as f32 / 16_777_216.0).to_bits();
    f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
fn widen_e4m3(bits: u32) -> f32 {
    // The same fields in an f16, whose exponent bias is 8 higher.
    let magnitude = if bits & 0x7f == 0x7f { 0x7e00 } else { (bits & 0x7f) << 7 };
    widen_f16((bits & 0x80) << 8 | magnitude) * 256.0
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each passes its caller's promise on")]
impl Vector for Portable {
    const REGISTERS: usize = 16;
    const SPECIALIZES: bool = false;

    type Int8Dot = Absent;
    type Maddubs = Absent;
    type Bf16Dot = Absent;

    #[inline(never)]
    fn run<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    /// Not fused: without the instruction, that is a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.if_below(other, other, self)
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if self.0[i] < limit.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    #[inline(always)]
    fn any_below(self, limit: Self) -> bool {
        (0..4).any(|i| self.0[i] < limit.0[i])
    }

    #[inline(always)]
    fn lanes_below(self, limit: Self) -> u32 {
        (0..4).map(|i| u32::from(self.0[i] < limit.0[i]) << i).sum()
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|Self([a, b, c, d])| (a + b) + (c + d))
    }

    #[inline(always)]
    fn quad_sums(vectors: [Self; 4]) -> Self {
        Self(Self::sums(vectors))
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.0, other.0);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }

    #[inline(always)]
    fn exp2_by(self, on_unit: impl FnOnce(Self) -> Self) -> Self {
        let magic = Self::splat(super::ROUNDER);
        let x = self.max(Self::splat(-127.0));
        let nearest = x + magic;
        let floor = x.if_below(nearest - magic, nearest - Self::splat(1.0), nearest);
        let power = Self(from_fn(|i| f32::from_bits(floor.0[i].to_bits().wrapping_add(127) << 23)));
        on_unit(x - (floor - magic)) * power
    }

    #[inline(always)]
    fn ints_to_floats(self) -> Self {
        Self(from_fn(|i| self.0[i].to_bits() as i32 as f32))
    }

    #[inline(always)]
    fn dot_i16(self, a: Self, b: Self) -> Self {
        let (sums, a, b): ([i32; 4], [i16; 8], [i16; 8]) = (cast(self), cast(a), cast(b));
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        cast::<[i32; 4], _>(from_fn(|i| {
            sums[i].wrapping_add(product(2 * i)).wrapping_add(product(2 * i + 1))
        }))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        unsafe {
            Self::load(
                from,
                #[inline(always)]
                |bits: u16| widen_f16(bits.into()),
            )
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        unsafe { Self::load(from, bf16::to_f32) }
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        unsafe { Self::load::<i8>(from, f32::from) }
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        unsafe {
            Self::load(
                from,
                #[inline(always)]
                |bits: u8| widen_e4m3(bits.into()),
            )
        }
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> Self {
        cast(unsafe { from.cast::<[i8; 8]>().read_unaligned() }.map(i16::from))
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        unsafe { to.cast::<[bf16; 4]>().write_unaligned(self.0.map(bf16::from_f32)) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        unsafe { to.cast::<[f16; 4]>().write_unaligned(self.0.map(f16::from_f32_const)) }
    }
}
