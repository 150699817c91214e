//! What the kernels know of the processor beyond its instruction set.

use std::sync::OnceLock;

use crate::error::{Result, error};
use crate::isa::{Isa, Path};
use crate::os;
use crate::simd::prefetch::Level;

/// Chosen once for a context. Any tuning is right on any processor, though it can change the bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The L1 data cache that decode counts on, and the size of each of its ways: addresses that
    /// are a multiple of a way apart share a set.
    pub l1_bytes: usize,
    pub l1_way_bytes: usize,
    /// The largest step of all the heads that decode prefetches into L1 in address order.
    pub l1_lookahead_bytes: usize,
    /// The share of L2 that a task counts on: for prefill's queries and outputs, which every block
    /// of keys revisits, or for the step that decode reads and the one that it prefetches.
    pub task_bytes: usize,
    /// Prefill prefetches a block of keys as several streams at once.
    pub interleave_streams: bool,
    /// The smallest and largest tokens that decode reads so. See `decode::streams`.
    pub stream_token_bytes: Option<[usize; 2]>,
    /// Those streams pay only if they are also prefetched side by side, a line of each in turn.
    pub prefetches_streams: bool,
    /// Where decode prefetches the cache to.
    pub decode_prefetch: Level,
    /// Up to this many rows, decode's tiles each widen a 16-bit cache again rather than share a copy.
    pub rows_that_widen: usize,
}

impl Tuning {
    /// L1 is the rule for prefetches: on Zen 5 the L2 hint leaves most of the wait in place.
    const GENERIC: Self = Self {
        l1_bytes: 32 << 10,
        l1_way_bytes: 4 << 10,
        // Half of L1, and room for the scales of a block format.
        l1_lookahead_bytes: 17 << 10,
        task_bytes: 256 << 10,
        interleave_streams: false,
        stream_token_bytes: None,
        prefetches_streams: false,
        decode_prefetch: Level::L1,
        rows_that_widen: 0,
    };
    /// Intel's cores read main memory faster from several pages at once. With larger tokens, a step
    /// of neighbouring keys spans enough pages already.
    const INTEL: Self = Self {
        task_bytes: 512 << 10,
        interleave_streams: true,
        stream_token_bytes: Some([0, 1 << 10]),
        ..Self::GENERIC
    };
    /// So does Zen 3, from streams of at least two pages.
    const ZEN_3: Self = Self {
        stream_token_bytes: Some([256, 3 << 10]),
        prefetches_streams: true,
        ..Self::GENERIC
    };
    /// Zen 4 reads main memory up to half as fast again when it prefetches into L2.
    const ZEN_4: Self = Self { task_bytes: 512 << 10, decode_prefetch: Level::L2, ..Self::GENERIC };
    /// Zen 5 reads main memory a tenth faster in address order, even if some lines leave L1 early.
    /// It widens on pipes that the multiply-adds leave idle.
    const ZEN_5: Self = Self {
        task_bytes: 512 << 10,
        l1_lookahead_bytes: 32 << 10,
        rows_that_widen: 16,
        ..Self::GENERIC
    };

    /// The overrides, by which one machine tests the paths of all.
    pub const PRESETS: [(&str, Self); 5] = [
        ("generic", Self::GENERIC),
        ("intel", Self::INTEL),
        ("zen3", Self::ZEN_3),
        ("zen4", Self::ZEN_4),
        ("zen5", Self::ZEN_5),
    ];

    /// The preset that `name`, or else `CUSTOM_SDPA_TUNING`, gives. By default, this processor's.
    pub fn select(name: Option<&str>, isa: Isa) -> Result<Self> {
        static OVERRIDE: OnceLock<Result<Option<Tuning>>> = OnceLock::new();
        let read = || {
            os::environment(c"CUSTOM_SDPA_TUNING", |text| Self::parse("CUSTOM_SDPA_TUNING", text))
        };
        match name {
            Some(name) => Self::parse("tuning", name),
            None => Ok(OVERRIDE.get_or_init(read).clone()?.unwrap_or_else(|| Self::detect(isa))),
        }
    }

    fn parse(source: &str, text: &str) -> Result<Self> {
        let preset = Self::PRESETS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        preset.map(|&(_, tuning)| tuning).ok_or_else(|| {
            let names = Self::PRESETS.map(|(name, _)| name);
            error!(InvalidArgument, "{source} is {text:?}; expected one of {names:?}")
        })
    }

    fn detect(isa: Isa) -> Self {
        // A hypervisor traps CPUID, which then takes microseconds.
        static PROCESSOR: OnceLock<Processor> = OnceLock::new();
        let Processor { vendor, family, l2_bytes } = PROCESSOR.get_or_init(Processor::detect);
        let preset = match (vendor, family) {
            (b"Genu", _) => Self::INTEL,
            // Zen 3 and Zen 4 are of one family, and only Zen 4 has AVX-512.
            (b"Auth", 0x19) if isa.path() >= Path::Avx512 => Self::ZEN_4,
            (b"Auth", 0x19) => Self::ZEN_3,
            (b"Auth", 0x1a) => Self::ZEN_5,
            _ => Self::GENERIC,
        };
        Self { task_bytes: (l2_bytes / 2).clamp(256 << 10, 512 << 10), ..preset }
    }
}

/// Zeros stand for what the processor does not tell.
#[derive(Default)]
struct Processor {
    /// The first letters of CPUID's vendor string.
    vendor: [u8; 4],
    family: u32,
    l2_bytes: usize,
}

impl Processor {
    #[cfg(target_arch = "x86_64")]
    fn detect() -> Self {
        use std::arch::x86_64::__cpuid;
        const CACHES: u32 = 0x8000_0006;
        let signature = __cpuid(1).eax;
        let l2_kib = if __cpuid(0x8000_0000).eax >= CACHES { __cpuid(CACHES).ecx >> 16 } else { 0 };
        Self {
            vendor: __cpuid(0).ebx.to_le_bytes(),
            family: (signature >> 8 & 0xf) + (signature >> 20 & 0xff),
            l2_bytes: (l2_kib as usize) << 10,
        }
    }

    /// Arm keeps its cache sizes from user code.
    #[cfg(not(target_arch = "x86_64"))]
    fn detect() -> Self {
        Self::default()
    }
}
