//! Tensor maps, which tell TMA a tensor's shape and the box to copy at a time.

use cudarc::driver::sys;

use crate::cuda::params::{BYTE_TILE, INT8, Params, Quantized, TensorMap, View};
use crate::cuda::runtime::driver::call;
use crate::error::Result;

/// TMA starts a copy only at a multiple of this many bytes.
pub const ALIGNMENT: i32 = 16;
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
    pub fn encode(&self, extent: [usize; 2], map: &mut TensorMap) -> Result<()> {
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
                std::ptr::from_mut(map).cast(),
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

/// Moves a map to another tensor of the layout that it was encoded for.
pub fn point_at(view: &View, map: &mut TensorMap) -> Result<()> {
    // SAFETY: the driver only writes the address into the map.
    unsafe { call!(cuTensorMapReplaceAddress(std::ptr::from_mut(map).cast(), view.data as *mut _)) }
}

/// Whether the strides of Q, K and V are ones that a tensor map can have.
pub fn can_map_inputs(params: &Params) -> bool {
    input_layouts(params).iter().all(Layout::can_map)
}

/// Whether TMA can load the mask.
pub fn can_map_mask(params: &Params) -> bool {
    let mask = &params.mask;
    (mask.data as i64 | mask.batch | mask.head | mask.row) % i64::from(ALIGNMENT) == 0
        && mask.column == mask.element_size() as i64
        // Its coordinates count bytes, up to a tile past the last key.
        && params.keys <= (i32::MAX - 1024) / 4
        && mask_layout(params).can_map()
}

/// The mask's layout in bytes, without the dimensions in which it is broadcast.
pub fn mask_layout(p: &Params) -> Layout {
    let mask = &p.mask;
    let size = |stride, size| if stride == 0 { 1 } else { size };
    let sizes = [
        size(mask.batch, p.query_batches() as i32),
        size(mask.head, p.kv_heads * p.group),
        size(mask.row, p.queries),
        p.keys * mask.column as i32,
    ];
    Layout::new(&View { dtype: INT8, ..*mask }, sizes)
}

/// Of Q, K and V.
pub fn input_layouts(p: &Params) -> [Layout; 3] {
    let (blocks, keys) = (p.pool_pages, if p.page_size == 0 { p.keys } else { p.page_size });
    [
        Layout::new(&p.q, [p.query_batches() as i32, p.kv_heads * p.group, p.queries, p.key_dim]),
        Layout::new(&p.k, [blocks, p.kv_heads, keys, p.key_dim]),
        Layout::new(&p.v, [blocks, p.kv_heads, keys, p.value_dim]),
    ]
}

impl Quantized {
    /// Of the copies of Q, K and V.
    pub(super) fn layouts(&self, p: &Params) -> [Layout; 3] {
        let of_queries = [p.query_batches() as i32, p.kv_heads * p.group, p.queries, BYTE_TILE];
        let batches = if p.k_offsets.is_present() { self.key_tiles } else { p.batch };
        let of_keys = [batches, p.kv_heads, self.key_tiles * BYTE_TILE, BYTE_TILE];
        [
            Layout::new(&self.q, of_queries),
            Layout::new(&self.k, of_keys),
            if self.borrows_v != 0 { input_layouts(p)[2] } else { Layout::new(&self.v, of_keys) },
        ]
    }
}
