//! Tensor maps, which tell the copy engine a tensor's shape and the box to copy at a time.

use cudarc::driver::sys::{self, CUtensorMap};

use crate::cuda::driver::call;
use crate::cuda::params::View;
use crate::error::Result;

/// A box is this wide, and arrives swizzled as the tensor cores expect.
const SLAB_BYTES: usize = 128;
const MAX_STRIDE: i64 = 1 << 40;

/// Dimensions run from the innermost outwards.
#[derive(Clone, Copy)]
pub struct Layout {
    data: u64,
    element_size: usize,
    sizes: [u64; 4],
    /// In bytes, of all but the first dimension.
    strides: [i64; 3],
}

impl Layout {
    #[inline]
    pub fn new(view: &View, [batches, heads, rows, columns]: [i32; 4]) -> Self {
        // The stride of a dimension of size 1 is never used, but checked.
        let stride = |size, stride| if size == 1 { SLAB_BYTES as i64 } else { stride };
        let strides =
            [stride(rows, view.row), stride(heads, view.head), stride(batches, view.batch)];
        let sizes = [columns as u64, rows as u64, heads as u64, batches as u64];
        Self { data: view.data, element_size: view.element_size(), sizes, strides }
    }

    pub fn with_heads_inside_rows(mut self) -> Self {
        self.sizes.swap(1, 2);
        self.strides.swap(0, 1);
        self
    }

    /// Whether an aligned tensor with this layout can have a map.
    pub fn can_map(&self) -> bool {
        !self.sizes.contains(&0)
            && self.strides.iter().all(|stride| (1..MAX_STRIDE).contains(stride))
    }

    /// `extent` is the box's size in the second and third dimensions.
    pub fn encode(&self, extent: [usize; 2], map: &mut CUtensorMap) -> Result<()> {
        use sys::CUtensorMapDataType::*;
        let dtype = if self.element_size == 1 {
            CU_TENSOR_MAP_DATA_TYPE_UINT8
        } else {
            CU_TENSOR_MAP_DATA_TYPE_UINT16
        };
        let size = [(SLAB_BYTES / self.element_size) as u32, extent[0] as u32, extent[1] as u32, 1];
        // SAFETY: the arrays have the lengths that four dimensions need, and the data is not read.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                map,
                dtype,
                4,
                self.data as *mut _,
                self.sizes.as_ptr(),
                self.strides.as_ptr().cast(),
                size.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
            ))
        }
    }
}

/// `view` has the layout that the map was encoded for.
pub fn point_at(view: &View, map: &mut CUtensorMap) -> Result<()> {
    // SAFETY: the map is an encoded one, and the data is not read.
    unsafe { call!(cuTensorMapReplaceAddress(map, view.data as *mut _)) }
}
