//! The CPU paths, and which of them this processor can run.

use std::ffi::CStr;
use std::fmt;
use std::sync::OnceLock;

use crate::error::{Result, error};
use crate::os;

/// In rising order. An `Isa` from [`Isa::select`] is one that the processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    NeonDotprod,
}

const NAMES: &[(Isa, &CStr)] = &[
    (Isa::Scalar, c"scalar"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx2, c"avx2"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx2Vnni, c"avx2-vnni"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx512, c"avx512"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx512Vnni, c"avx512-vnni"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx512Bf16, c"avx512-bf16"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Amx, c"amx"),
    #[cfg(target_arch = "aarch64")]
    (Isa::Neon, c"neon"),
    #[cfg(target_arch = "aarch64")]
    (Isa::NeonDotprod, c"neon-dotprod"),
];

impl Isa {
    /// The best path that the processor has, up to `limit` or else `CUSTOM_SDPA_ISA`.
    pub fn select(limit: Option<&str>) -> Result<Self> {
        static DEFAULT_LIMIT: OnceLock<Result<Option<Isa>>> = OnceLock::new();
        let read =
            || os::environment(c"CUSTOM_SDPA_ISA", |text| Self::parse("CUSTOM_SDPA_ISA", text));
        let limit = match limit {
            Some(text) => Some(Self::parse("isa", text)?),
            None => DEFAULT_LIMIT.get_or_init(read).clone()?,
        };
        let mut best_first = NAMES.iter().rev().map(|&(isa, _)| isa);
        Ok(best_first
            .find(|&isa| limit.is_none_or(|limit| isa <= limit) && isa.is_present())
            .unwrap_or(Self::Scalar))
    }

    #[cfg(test)]
    pub fn present() -> impl Iterator<Item = Self> {
        NAMES.iter().map(|&(isa, _)| isa).filter(|isa| isa.is_present())
    }

    pub fn name(self) -> &'static CStr {
        NAMES[self as usize].1
    }

    fn parse(source: &str, text: &str) -> Result<Self> {
        struct Choices;
        impl fmt::Display for Choices {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                NAMES.iter().try_for_each(|(_, name)| write!(f, " {name:?}"))
            }
        }
        let letters = || {
            text.bytes()
                .filter(|byte| !byte.is_ascii_whitespace())
                .map(|byte| byte.to_ascii_lowercase())
        };
        let known = NAMES.iter().find(|(_, name)| letters().eq(name.to_bytes().iter().copied()));
        known.map(|&(isa, _)| isa).ok_or_else(|| {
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
        }
    }

    #[cfg(target_arch = "aarch64")]
    fn is_present(self) -> bool {
        self != Self::NeonDotprod || std::arch::is_aarch64_feature_detected!("dotprod")
    }
}

/// Whether this is one of Intel's, whose cores read main memory faster from several pages at once.
pub fn reads_faster_in_streams() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static IS_INTEL: OnceLock<bool> = OnceLock::new();
        *IS_INTEL.get_or_init(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether this is a Zen 4, where decode reads main memory up to half as fast again when it
/// prefetches into L2 and not into L1. On Zen 5 and Ice Lake that gains nothing.
pub fn streams_faster_into_l2() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        static IS_ZEN_4: OnceLock<bool> = OnceLock::new();
        *IS_ZEN_4.get_or_init(|| {
            let (vendor, signature) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
            let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
            // Zen 3 is of the same family.
            vendor == *b"Auth" && family == 0x19 && Isa::Avx512.is_present()
        })
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}
