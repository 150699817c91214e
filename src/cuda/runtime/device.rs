//! What planning knows of a GPU. A description needs no driver, so plans can be tested without one.

use std::ffi::OsStr;
use std::sync::OnceLock;

use super::driver::Version;
use crate::cuda::params::HOPPER_SHARED_BYTES;
use crate::error::{Result, error};

/// A GPU as the driver reports it.
#[derive(Clone, Copy, Debug)]
pub struct Chip {
    /// 90 for compute capability 9.0.
    pub capability: u32,
    pub sm_count: usize,
    pub l2_bytes: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
}

/// What the environment withholds of a GPU, so that one card can test another's paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub portable_only: bool,
    pub shared_bytes: Option<usize>,
}

/// What this build may use of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub sm_count: usize,
    /// No partition of the chip has fewer multiprocessors, so this many blocks are sure to run at once.
    pub fewest_sms: usize,
    pub l2_bytes: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    pub has_sm90_kernels: bool,
    /// The code that the portable kernels run as was compiled with thread block clusters.
    pub has_clusters: bool,
    /// The driver allows programmatic dependent launch, in a graph too.
    pub overlaps_launches: bool,
}

impl Device {
    /// The portable kernels were compiled for `architectures`, in ascending order.
    pub fn new(chip: Chip, driver: Version, architectures: &[u32], limits: Limits) -> Result<Self> {
        let Chip { capability, sm_count, l2_bytes, .. } = chip;
        let (major, minor) = (capability / 10, capability % 10);
        if major < 8 {
            return Err(error!(
                Unsupported,
                "the CUDA device has compute capability {major}.{minor}; expected 8.0 or later"
            ));
        }
        let Some(&code) = architectures.iter().rfind(|&&built| built <= capability) else {
            return Err(error!(
                Unsupported,
                "the CUDA device has compute capability {major}.{minor}, and this build has kernels \
                 for {architectures:?}; build again with {capability} in CUSTOM_SDPA_CUDA_ARCHS"
            ));
        };
        let shared_bytes = chip.shared_bytes.min(limits.shared_bytes.unwrap_or(usize::MAX));
        Ok(Self {
            sm_count,
            fewest_sms: sm_count.min(if major >= 9 { 8 } else { 4 }),
            l2_bytes,
            shared_bytes,
            has_sm90_kernels: capability == 90
                && !limits.portable_only
                && shared_bytes >= HOPPER_SHARED_BYTES as usize,
            has_clusters: code >= 90,
            overlaps_launches: driver >= (12, 3),
        })
    }

    /// How many blocks with this much shared memory a multiprocessor holds.
    pub fn resident_blocks(&self, shared_bytes: usize) -> usize {
        // A multiprocessor has this much more than a block can, and keeps as much for each block.
        const RESERVED: usize = 1024;
        (self.shared_bytes + RESERVED) / (shared_bytes + RESERVED)
    }
}

const KERNELS: &str = "CUSTOM_SDPA_CUDA_KERNELS";
const SHARED_BYTES: &str = "CUSTOM_SDPA_CUDA_SHARED_BYTES";

impl Limits {
    /// The environment is read once.
    pub fn from_environment() -> Result<Self> {
        static LIMITS: OnceLock<Result<Limits>> = OnceLock::new();
        let read = |name| std::env::var_os(name).unwrap_or_default();
        LIMITS.get_or_init(|| Self::parse(&read(KERNELS), &read(SHARED_BYTES))).clone()
    }

    fn parse(kernels: &OsStr, shared_bytes: &OsStr) -> Result<Self> {
        // Every CUDA device has this much, and the pre-passes count on it.
        const LEAST: usize = 48 << 10;
        let portable_only = match kernels.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "hopper" => false,
            "portable" => true,
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "{KERNELS} is {kernels:?}; expected hopper or portable"
                ));
            }
        };
        let shared_bytes = match shared_bytes.to_string_lossy().trim() {
            "" => None,
            text => Some(text.parse().ok().filter(|&bytes| bytes >= LEAST).ok_or_else(|| {
                error!(InvalidArgument, "{SHARED_BYTES} is {text:?}; expected {LEAST} or more")
            })?),
        };
        Ok(Self { portable_only, shared_bytes })
    }
}

#[cfg(test)]
pub mod tests {
    use super::{Chip, Device, Limits};

    pub const H100: Chip =
        Chip { capability: 90, sm_count: 132, l2_bytes: 50 << 20, shared_bytes: 232_448 };
    pub const A100: Chip =
        Chip { capability: 80, sm_count: 108, l2_bytes: 40 << 20, shared_bytes: 166_912 };
    pub const RTX_4090: Chip =
        Chip { capability: 89, sm_count: 128, l2_bytes: 72 << 20, shared_bytes: 101_376 };

    #[test]
    fn clusters_follow_the_code_that_runs_and_not_the_chip() {
        let on_h100 = |built| Device::new(H100, (13, 0), built, Limits::default()).unwrap();
        assert!(on_h100(&[80, 90]).has_clusters);
        assert!(!on_h100(&[80]).has_clusters);
        assert!(!on_h100(&[80, 100]).has_clusters);
    }

    #[test]
    fn a_chip_older_than_the_build_is_told_what_to_build() {
        let error = Device::new(A100, (13, 0), &[86, 90], Limits::default()).unwrap_err();
        assert!(error.message().contains("80 in CUSTOM_SDPA_CUDA_ARCHS"), "{error}");
    }

    #[test]
    fn capped_shared_memory_leaves_the_portable_kernels() {
        let limits = Limits::parse("".as_ref(), "101376".as_ref()).unwrap();
        let device = Device::new(H100, (13, 0), &[80, 90], limits).unwrap();
        assert_eq!((device.shared_bytes, device.has_sm90_kernels), (101_376, false));
        for bad in ["99k", "1024", "-1"] {
            let error = Limits::parse("".as_ref(), bad.as_ref()).unwrap_err();
            assert!(error.message().contains("CUSTOM_SDPA_CUDA_SHARED_BYTES"), "{error}");
        }
    }
}
