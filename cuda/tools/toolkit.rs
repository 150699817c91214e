//! What is compiled, for which chips, and by which versions of nvcc.

use std::path::PathBuf;
use std::{fs, io};

/// Split-KV's cluster reduction uses `st.async`, which came with CUDA 12.1.
const OLDEST_NVCC: (u32, u32) = (12, 1);

/// A translation unit, which becomes one image.
pub struct Unit {
    pub source: PathBuf,
    pub chips: Chips,
    /// Its `__global__` functions.
    pub kernels: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chips {
    Hopper,
    /// Those of `CUSTOM_SDPA_CUDA_ARCHS`.
    Listed,
    /// The same chips, all from the oldest one's PTX. That halves the compiling of kernels to which
    /// later chips would add nothing but an earlier start.
    ListedAsOldest,
    /// The Hopper kernels are in every build, and their pre-passes need Hopper's instructions too:
    /// code for sm_80 cannot round to fp8.
    ListedAndHopper,
}

impl Unit {
    pub fn handwritten(source: PathBuf) -> io::Result<Self> {
        let name = |definition: &str| {
            let after_bounds = definition.split_once(')')?.1;
            Some(after_bounds.split_once('(')?.0.trim().to_owned())
        };
        let text = fs::read_to_string(&source)?;
        let kernels = text.split("__launch_bounds__").skip(1).filter_map(name).collect();
        Ok(Self { source, chips: Chips::ListedAndHopper, kernels })
    }
}

#[derive(Debug)]
pub struct Toolkit {
    /// Major and minor.
    pub version: (u32, u32),
    /// Ascending; 90 stands for compute capability 9.0.
    pub architectures: Vec<u32>,
}

impl Toolkit {
    /// `banner` is what `nvcc --version` printed, and `list` is `CUSTOM_SDPA_CUDA_ARCHS`.
    pub fn new(nvcc: &str, banner: &str, list: Option<&str>) -> Result<Self, String> {
        let release = || {
            let (major, minor) =
                banner.split_once("release ")?.1.split(',').next()?.split_once('.')?;
            Some((major.parse().ok()?, minor.trim().parse().ok()?))
        };
        let version = release().ok_or_else(|| unusable(nvcc, "names no release"))?;
        if version < OLDEST_NVCC {
            return Err(unusable(nvcc, &format!("is release {}.{}", version.0, version.1)));
        }
        let list = list.unwrap_or("80,90");
        let mut architectures = list
            .split(',')
            .map(|item| item.trim().parse().ok().filter(|&number| number >= 80))
            .collect::<Option<Vec<u32>>>()
            .ok_or(format!(
                "CUSTOM_SDPA_CUDA_ARCHS is `{list}`; expected numbers from 80 up, such as 80,90"
            ))?;
        architectures.sort_unstable();
        architectures.dedup();
        Ok(Self { version, architectures })
    }

    /// The smallest images need a driver for CUDA 12.4, which only those of CUDA 13 are sure to get.
    pub fn flags(&self) -> &'static [&'static str] {
        const ALL: &[&str] =
            &["-std=c++17", "-fatbin", "-Xfatbin=-compress-all", "-Xfatbin=-compress-mode=size"];
        if self.version.0 >= 13 { ALL } else { &ALL[..3] }
    }

    /// Machine code for each architecture, and PTX for the oldest of each generation. The driver
    /// compiles that PTX for chips that none of the machine code runs on: later ones, and sm_87.
    pub fn targets(&self, chips: Chips) -> Vec<String> {
        let mut numbers = self.architectures.clone();
        match chips {
            Chips::Hopper => return vec!["-gencode=arch=compute_90a,code=sm_90a".into()],
            Chips::ListedAsOldest => {
                let code: String = numbers.iter().map(|number| format!("sm_{number},")).collect();
                let oldest = format!("compute_{}", numbers[0]);
                return vec![format!("-gencode=arch={oldest},code=[{code}{oldest}]")];
            }
            Chips::ListedAndHopper if !numbers.contains(&90) => numbers.push(90),
            Chips::ListedAndHopper | Chips::Listed => {}
        }
        let target = |&number: &u32| {
            if numbers.iter().any(|&other| other < number && other / 10 == number / 10) {
                format!("-gencode=arch=compute_{number},code=sm_{number}")
            } else {
                format!("-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]")
            }
        };
        numbers.iter().map(target).collect()
    }
}

/// The message for an nvcc that cannot build the kernels.
pub fn unusable(nvcc: &str, why: &str) -> String {
    let (major, minor) = OLDEST_NVCC;
    format!(
        "CUDA support needs nvcc {major}.{minor} or later, and `{nvcc}` {why}.\n\
         Set NVCC to such a compiler, or CUDA_HOME to its toolkit. For a CUDA 13 driver,\n  \
         pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.2'\n\
         puts one in site-packages/nvidia/cu13/bin. Or build without CUDA:\n  \
         CUSTOM_SDPA_CUDA=0 pip install .\n  \
         make CUDA=0"
    )
}
