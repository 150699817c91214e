//! The CPU paths, and which of them this processor can run.

use std::ffi::CStr;
use std::fmt;
use std::sync::OnceLock;

use crate::error::{Result, error};
use crate::os;

/// The name of a CPU path. Each architecture's are in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    Scalar,
    Avx2,
    Avx2Vnni,
    Avx512,
    Avx512Vnni,
    Avx512Bf16,
    Amx,
    Neon,
    NeonDotprod,
    NeonI8mm,
    NeonBf16,
}

/// Proof that this processor can run a [`Path`]: only detection makes one. Every vector type and
/// every extension in `simd` is reached through it.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Path);

impl Isa {
    /// The best path that the processor has, up to `limit` or else `CUSTOM_SDPA_ISA`.
    pub fn select(limit: Option<&str>) -> Result<Self> {
        static DEFAULT_LIMIT: OnceLock<Result<Option<Path>>> = OnceLock::new();
        let read =
            || os::environment(c"CUSTOM_SDPA_ISA", |text| Path::parse("CUSTOM_SDPA_ISA", text));
        let limit = match limit {
            Some(text) => Some(Path::parse("isa", text)?),
            None => DEFAULT_LIMIT.get_or_init(read).clone()?.or_else(Path::fastest_if_not_highest),
        };
        let mut best_first = Path::NATIVE.iter().rev().copied();
        let best =
            best_first.find(|&path| limit.is_none_or(|limit| path <= limit) && path.is_present());
        Ok(Self(best.unwrap_or(Path::Scalar)))
    }

    #[cfg(test)]
    pub fn present() -> impl Iterator<Item = Self> {
        Path::NATIVE.iter().copied().filter(|path| path.is_present()).map(Self)
    }

    pub fn path(self) -> Path {
        self.0
    }

    pub fn name(self) -> &'static CStr {
        self.0.name()
    }
}

impl Path {
    #[cfg(test)]
    pub const ALL: [Self; 11] = {
        use Path::*;
        [
            Scalar,
            Avx2,
            Avx2Vnni,
            Avx512,
            Avx512Vnni,
            Avx512Bf16,
            Amx,
            Neon,
            NeonDotprod,
            NeonI8mm,
            NeonBf16,
        ]
    };

    /// The paths of the architecture that this is built for.
    #[cfg(target_arch = "x86_64")]
    const NATIVE: &[Self] = &[
        Self::Scalar,
        Self::Avx2,
        Self::Avx2Vnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Amx,
    ];
    #[cfg(target_arch = "aarch64")]
    const NATIVE: &[Self] =
        &[Self::Scalar, Self::Neon, Self::NeonDotprod, Self::NeonI8mm, Self::NeonBf16];

    pub fn name(self) -> &'static CStr {
        match self {
            Self::Scalar => c"scalar",
            Self::Avx2 => c"avx2",
            Self::Avx2Vnni => c"avx2-vnni",
            Self::Avx512 => c"avx512",
            Self::Avx512Vnni => c"avx512-vnni",
            Self::Avx512Bf16 => c"avx512-bf16",
            Self::Amx => c"amx",
            Self::Neon => c"neon",
            Self::NeonDotprod => c"neon-dotprod",
            Self::NeonI8mm => c"neon-i8mm",
            Self::NeonBf16 => c"neon-bf16",
        }
    }

    /// Apple's cores have the matrix instructions, but by published peaks run `bfmmla` at about half
    /// the rate of f32's `fmla`, and `smmla` no faster than `sdot`.
    fn fastest_if_not_highest() -> Option<Self> {
        #[cfg(target_arch = "aarch64")]
        if os::arm::is_apple_processor() {
            return Some(Self::NeonDotprod);
        }
        None
    }

    fn parse(source: &str, text: &str) -> Result<Self> {
        struct Choices;
        impl fmt::Display for Choices {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                Path::NATIVE.iter().try_for_each(|path| write!(f, " {:?}", path.name()))
            }
        }
        let letters = || {
            text.bytes()
                .filter(|byte| !byte.is_ascii_whitespace())
                .map(|byte| byte.to_ascii_lowercase())
        };
        let known =
            Self::NATIVE.iter().find(|path| letters().eq(path.name().to_bytes().iter().copied()));
        known.copied().ok_or_else(|| {
            error!(InvalidArgument, "{source} is {text:?}; expected one of{Choices}")
        })
    }

    #[cfg(target_arch = "x86_64")]
    fn is_present(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Scalar => true,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx2Vnni => Self::Avx2.is_present() && has!("avxvnni"),
            Self::Avx512 => {
                Self::Avx2.is_present()
                    && has!("avx512f")
                    && has!("avx512bw")
                    && has!("avx512dq")
                    && has!("avx512vl")
            }
            Self::Avx512Vnni => Self::Avx512.is_present() && has!("avx512vnni"),
            Self::Avx512Bf16 => Self::Avx512Vnni.is_present() && has!("avx512bf16"),
            Self::Amx => {
                const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
                Self::Avx512Bf16.is_present()
                    && std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_TILE_INT8 == BF16_TILE_INT8
                    && os::request_amx()
            }
            Self::Neon | Self::NeonDotprod | Self::NeonI8mm | Self::NeonBf16 => false,
        }
    }

    #[cfg(target_arch = "aarch64")]
    fn is_present(self) -> bool {
        match self {
            Self::Scalar | Self::Neon => true,
            Self::NeonDotprod => std::arch::is_aarch64_feature_detected!("dotprod"),
            Self::NeonI8mm => Self::NeonDotprod.is_present() && os::arm::has_i8mm(),
            Self::NeonBf16 => Self::NeonI8mm.is_present() && os::arm::has_bf16(),
            _ => false,
        }
    }
}
