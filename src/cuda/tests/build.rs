//! What the build compiles, for chips and toolkits that no test machine has.

#[allow(dead_code, reason = "the build script uses more of it")]
#[path = "../../../cuda/tools/toolkit.rs"]
mod toolkit;

use super::coverage::every_kernel;
use crate::cuda::declaration::Architecture;
use crate::cuda::runtime::compiled::{ARCHITECTURES, Function, IMAGES, QUANTIZE};
use toolkit::{Chips, Toolkit};

const PTX: u16 = 1;
const MACHINE_CODE: u16 = 2;

/// The kind and the architecture of each entry in the fatbin that holds a function.
fn contents(function: Function) -> Vec<(u16, u32)> {
    let image = &IMAGES[usize::from(function.image)].0;
    let read = |at: usize, bytes: usize| {
        image[at..at + bytes].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
    };
    assert_eq!(read(0, 4), 0xba55_ed50, "a fatbin's magic number");
    let (mut entries, mut at) = (Vec::new(), read(6, 2));
    while at < read(6, 2) + read(8, 8) {
        entries.push((read(at, 2) as u16, read(at + 28, 4) as u32));
        at += read(at + 4, 4) + read(at + 8, 8);
    }
    entries
}

/// The default build so has PTX for compute_80, which is what sm_87 runs.
#[test]
fn portable_kernels_have_machine_code_and_the_oldest_architectures_ptx() {
    let portable =
        every_kernel().filter(|it| it.family.template.architecture() == Architecture::Sm80);
    for function in portable.map(|kernel| kernel.function).chain([QUANTIZE]) {
        let entries = contents(function);
        assert!(entries.contains(&(PTX, ARCHITECTURES[0])), "{function:?}: {entries:?}");
        for &architecture in ARCHITECTURES {
            assert!(entries.contains(&(MACHINE_CODE, architecture)), "{function:?}: {entries:?}");
        }
    }
}

#[test]
fn the_hopper_kernels_pre_pass_can_round_to_fp8_in_any_build() {
    assert!(contents(QUANTIZE).contains(&(MACHINE_CODE, 90)));
    for list in ["80", "86,89", "80,100"] {
        let toolkit = Toolkit::new("nvcc", "release 13.0, V13.0.88", Some(list)).unwrap();
        let targets = toolkit.targets(Chips::ListedAndHopper);
        assert!(targets.iter().any(|target| target.contains("sm_90")), "{targets:?}");
    }
}

#[test]
fn the_default_targets_have_ptx_for_sm_87_and_for_later_chips() {
    let toolkit = Toolkit::new("nvcc", "release 12.1, V12.1.105", None).unwrap();
    assert_eq!(
        toolkit.targets(Chips::Listed),
        [
            "-gencode=arch=compute_80,code=[sm_80,compute_80]",
            "-gencode=arch=compute_90,code=[sm_90,compute_90]"
        ]
    );
    assert_eq!(
        toolkit.targets(Chips::ListedAsOldest),
        ["-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]"]
    );
}

#[test]
fn an_old_nvcc_is_told_the_version_needed_and_the_way_out() {
    for release in ["12.0", "11.8"] {
        let banner =
            format!("nvcc: NVIDIA (R)\nCuda compilation tools, release {release}, V{release}.1");
        let message = Toolkit::new("/usr/bin/nvcc", &banner, None).unwrap_err();
        for words in
            ["nvcc 12.1 or later", release, "pip install 'cuda-toolkit", "CUSTOM_SDPA_CUDA=0"]
        {
            assert!(message.contains(words), "{message}");
        }
    }
}
