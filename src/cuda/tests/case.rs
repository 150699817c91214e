//! Seeded attention calls. A case describes its tensors, and holds no data until it is run.

use std::rc::Rc;

use fastrand::Rng;

use crate::feature::Feature::{self, *};
use crate::feature::Features;
use crate::{Attention, DType, Device, Precision, Tensor, TensorMut, f16};

pub const WINDOW_LEFT: usize = 150;
pub const KEEP: usize = 100;
pub const SOFTCAP: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub batch: usize,
    pub kv_heads: usize,
    pub group: usize,
    /// The most that a sequence has.
    pub queries: usize,
    pub keys: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub dtype: DType,
    /// Of the tensors that `features` make 8-bit.
    pub byte_dtype: DType,
    /// Of K and V under `BlockCache` or `NarrowerCache`. One may be `byte_dtype` or `dtype`.
    pub cache_formats: [DType; 2],
    /// V is a view of K's first channels, where they have one type.
    pub latent: bool,
    /// The mask is bool, unless it has to be of another float type.
    pub bool_mask: bool,
    /// An 8-bit tensor has a scale for each head, and not for each token.
    pub head_scales: bool,
    /// Under `KeyLists`.
    pub lists: Lists,
    pub precision: Precision,
    pub features: Features,
}

/// The shape of a case's key lists.
#[derive(Clone, Copy, Debug)]
pub struct Lists {
    /// As [`Attention::index_block`].
    pub block: (usize, usize),
    /// 1, the KV heads or the query heads.
    pub heads: usize,
    pub dtype: DType,
}

/// A tensor, with each element as a function of its offset in memory.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    pub element: Rc<dyn Fn(usize) -> f64>,
}

impl Array {
    fn new(dtype: DType, shape: &[usize], element: impl Fn(usize) -> f64 + 'static) -> Self {
        let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
        Self { dtype, shape: shape.into(), strides, element: Rc::new(element) }
    }

    fn of_indices(shape: &[usize], values: impl Iterator<Item = usize>) -> Self {
        let values: Vec<_> = values.collect();
        Self::new(DType::I32, shape, move |offset| values[offset] as f64)
    }

    /// With this many elements from one row to the next.
    fn with_pitch(mut self, pitch: usize) -> Self {
        let [_, heads, rows, _] = self.shape[..] else { panic!("four dimensions") };
        self.strides = vec![heads * rows * pitch, rows * pitch, pitch, 1];
        self
    }

    /// Dimensions of size 1 broadcast.
    pub fn offset(&self, index: &[usize]) -> usize {
        let dims = index.iter().zip(&self.shape).zip(&self.strides);
        dims.map(|((i, &size), stride)| if size == 1 { 0 } else { i * stride }).sum()
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        (self.element)(self.offset(index))
    }

    /// The elements of memory that it spans.
    pub fn len(&self) -> usize {
        self.offset(&self.shape.iter().map(|size| size - 1).collect::<Vec<_>>()) + 1
    }
}

/// Q, K or V.
pub struct Input {
    pub values: Array,
    pub scales: Option<Array>,
    pub zero_points: Option<Array>,
}

pub struct Arrays {
    pub inputs: [Input; 3],
    pub out: Array,
    pub lse: Option<Array>,
    pub mask: Option<Array>,
    pub kv_lens: Option<Array>,
    pub start_positions: Option<Array>,
    pub q_offsets: Option<Array>,
    pub k_offsets: Option<Array>,
    pub page_table: Option<Array>,
    pub sinks: Option<Array>,
    pub key_scores: Option<Array>,
    pub key_indices: Option<Array>,
}

/// From 0 to `count - 1`.
fn noise(salt: u64, offset: usize, count: u64) -> f64 {
    (Rng::with_seed(salt << 40 | offset as u64).u64(..) % count) as f64
}

/// What a case must also have for a feature to mean anything.
fn prerequisites(feature: Feature) -> &'static [Feature] {
    match feature {
        TopK => &[KeyScores],
        TopKByRow => &[TopK, KeyScores, Mask, PerRowMask],
        ZeroPoints => &[QuantizedCache],
        PagesNotBy16 | PagesNotBy8 => &[Pages],
        PerRowMask | UnalignedMask | MaskOfOtherType => &[Mask],
        _ => &[],
    }
}

impl Case {
    pub fn seeded(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut features = Features::NONE.with_if(RightBound, rng.bool());
        for _ in 0..rng.usize(..4) {
            let list = if rng.usize(..4) == 0 { Feature::OF_CUDA } else { Feature::ALL };
            let feature = *rng.choice(list).unwrap();
            features = features.with(&[feature]).with(prerequisites(feature));
        }
        if [Mask, KeyScores, Pages].into_iter().any(|other| features.contains(other)) {
            features = features.without(PackedKeys);
        }
        if features.contains(KeyScores) {
            features = features.without(KeyLists);
        }
        let narrow = [(32, 16), (40, 24), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)];
        let dims = [&narrow[..], &[(512, 320), (512, 512), (576, 512)]].concat();
        let (key_dim, value_dim): (usize, usize) = rng.choice(dims).unwrap();
        let (key_dim, value_dim) = match features.contains(BlockCache) {
            true => (key_dim.next_multiple_of(32), value_dim.next_multiple_of(32)),
            false => (key_dim, value_dim),
        };
        let fp8 = rng.bool() && !features.contains(ZeroPoints);
        let byte_dtype = if fp8 { DType::E4m3 } else { DType::I8 };
        let dtype = rng.choice(DType::FLOATS).unwrap();
        let dtype = if features.contains(NarrowerCache) { DType::F32 } else { dtype };
        let mut choices = vec![[DType::Q8_0, DType::Q4_0], [DType::F16, DType::Bf16]];
        if !features.contains(BlockCache) {
            choices.remove(0);
        } else if !features.contains(NarrowerCache) {
            choices.remove(1);
        }
        let mut cache_formats = [0, choices.len() - 1].map(|i| rng.choice(choices[i]).unwrap());
        if features.contains(QuantizedCache) {
            cache_formats[rng.usize(..2)] = byte_dtype;
        } else if rng.usize(..5) == 0 {
            cache_formats[rng.usize(..2)] = dtype;
        }
        let eight_bit = [Precision::Int8, Precision::Int8Fp8, Precision::Fp8];
        let latent = key_dim >= 512 && rng.bool();
        // Only a step that fills the chip gets the largest tiles of Hopper's decode.
        let fills = key_dim == 128 && features.contains(QuantizedCache) && fp8 && rng.bool();
        let (kv_heads, group) = match latent {
            _ if fills => (48, rng.choice([3, 4]).unwrap()),
            true => (1, rng.choice([3, 16, 40]).unwrap()),
            false => (rng.choice([1, 2, 4]).unwrap(), rng.choice([1, 3, 4]).unwrap()),
        };
        let blocks = [(1, 1), (1, 1), (1, 128), (3, 5), (50, 24), (64, 64), (128, 128), (200, 1)];
        let (list_rows, block_keys) = rng.choice(blocks).unwrap();
        let lists = Lists {
            block: (if features.contains(PackedQueries) { 1 } else { list_rows }, block_keys),
            heads: rng.choice([1, kv_heads, kv_heads * group]).unwrap(),
            dtype: rng.choice(DType::INDICES).unwrap(),
        };
        Self {
            batch: if fills { 5 } else { rng.choice([1, 3, 5]).unwrap() },
            kv_heads,
            group,
            queries: *rng
                .choice(if fills { &[10, 20][..] } else { &[1, 5, 70, 300, 570] })
                .unwrap(),
            keys: if fills { 304 } else { rng.choice([304, 608, 1520]).unwrap() },
            key_dim,
            value_dim,
            dtype,
            byte_dtype,
            cache_formats,
            latent,
            lists,
            precision: *eight_bit.get(rng.usize(..12)).unwrap_or(&Precision::Exact),
            features,
            bool_mask: rng.bool() && !features.contains(MaskOfOtherType),
            head_scales: fills || rng.usize(..3) == 0,
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(feature)
    }

    /// Of Q, K and V.
    fn input_types(&self) -> [DType; 3] {
        let of = |quantized| if self.has(quantized) { self.byte_dtype } else { self.dtype };
        let [k, v] = match self.has(BlockCache) || self.has(NarrowerCache) {
            true => self.cache_formats,
            false => [of(QuantizedCache); 2],
        };
        [of(QuantizedQueries), k, v]
    }

    pub fn value_is_in_key(&self) -> bool {
        let [_, k, v] = self.input_types();
        self.latent && k == v
    }

    /// The float type whose error bound the result has.
    pub fn least_precise_type(&self) -> DType {
        let [_, k, v] = self.input_types();
        if k == v && k.size() == 2 { k } else { self.dtype }
    }

    pub fn scale(&self) -> f64 {
        let usual = (self.key_dim as f64).sqrt().recip();
        match (self.has(NonPositiveScale), self.has(UnfoldableScale)) {
            (true, _) => -usual,
            (false, true) => 1e-31,
            (false, false) => usual,
        }
    }

    pub fn queries_of(&self, sequence: usize) -> usize {
        if self.has(PackedQueries) {
            self.queries.div_ceil(1 + 4 * (sequence % 3))
        } else {
            self.queries
        }
    }

    /// With `k_offsets`, the second sequence has no keys.
    pub fn slots_of(&self, sequence: usize) -> usize {
        match (self.has(PackedKeys), sequence) {
            (false, _) => self.keys,
            (true, 1) => 0,
            (true, _) => self.keys - 37 * (sequence + 1),
        }
    }

    pub fn page_size(&self) -> usize {
        if self.has(PagesNotBy8) {
            4
        } else if self.has(PagesNotBy16) {
            8
        } else {
            16
        }
    }

    pub fn arrays(&self) -> Arrays {
        let Self { batch, kv_heads, keys, dtype, .. } = *self;
        let (heads, page_size) = (kv_heads * self.group, self.page_size());
        let when = |feature, make: &dyn Fn() -> Array| self.has(feature).then(make);
        let offsets = |length: fn(&Self, usize) -> usize| {
            let before = |end| (0..end).map(|sequence| length(self, sequence)).sum();
            Array::of_indices(&[batch + 1], (0..=batch).map(before))
        };
        let q_offsets = when(PackedQueries, &|| offsets(Self::queries_of));
        let k_offsets = when(PackedKeys, &|| offsets(Self::slots_of));
        let packed = |offsets: &Array| (1, offsets.at(&[batch]) as usize);
        let (q_batch, tokens) = q_offsets.as_ref().map_or((batch, self.queries), packed);
        let (pages, slots) = match &k_offsets {
            Some(offsets) => packed(offsets),
            None if self.has(Pages) => (batch * keys / page_size, page_size),
            None => (batch, keys),
        };

        // With 4 KV heads the pool has pages that the table does not name.
        let pool = pages + if self.has(Pages) && kv_heads == 4 { 3 } else { 0 };

        let [q, k, v] = self.input_types();
        let q = self.input(1, [q_batch, heads, tokens, self.key_dim], q);
        let mut k = self.input(2, [pool, kv_heads, slots, self.key_dim], k);
        let mut v = self.input(3, [pool, kv_heads, slots, self.value_dim], v);
        if self.has(BroadcastInputs) {
            k.values.strides[1] = 0;
        }
        if self.value_is_in_key() {
            v.values = Array { shape: v.values.shape, ..k.values.clone() };
            (v.scales, v.zero_points) = (k.scales.clone(), k.zero_points.clone());
        }
        let mask = || {
            let rows = if self.has(PerRowMask) { tokens } else { 1 };
            // A bool's element is what it adds to a score.
            let bias = if self.bool_mask { 0.0 } else { -0.5 };
            let element =
                move |offset| [f64::NEG_INFINITY, 0.0, 0.0, bias][noise(4, offset, 4) as usize];
            let other = if dtype == DType::F16 { DType::Bf16 } else { DType::F16 };
            let dtype = if self.has(MaskOfOtherType) { other } else { dtype };
            let dtype = if self.bool_mask { DType::Bool } else { dtype };
            Array::new(dtype, &[q_batch, 1, rows, keys], element)
                .with_pitch(keys + usize::from(self.has(UnalignedMask)))
        };
        let per_sequence =
            |of: &dyn Fn(usize) -> usize| Array::of_indices(&[batch], (0..batch).map(of));
        Arrays {
            inputs: [q, k, v],
            out: Array::new(dtype, &[q_batch, heads, tokens, self.value_dim], |_| f64::NAN)
                .with_pitch(self.value_dim + usize::from(self.has(UnalignedOutput))),
            lse: when(LogSumExp, &|| {
                Array::new(DType::F32, &[q_batch, heads, tokens], |_| f64::NAN)
            }),
            mask: when(Mask, &mask),
            kv_lens: when(Lengths, &|| per_sequence(&|b| self.slots_of(b) * 9 / (10 + b))),
            start_positions: when(StartPositions, &|| per_sequence(&|b| 90 + 45 * b)),
            q_offsets,
            k_offsets,
            page_table: when(Pages, &|| {
                Array::of_indices(&[batch, keys / page_size], (0..pages).rev())
            }),
            sinks: when(Sinks, &|| Array::new(DType::F32, &[heads], |head| noise(5, head, 5))),
            // No two of a head's keys tie.
            key_scores: when(KeyScores, &|| {
                let element = |offset| (offset * 769 % 2048) as f64 / 1024.0;
                Array::new(DType::F32, &[batch, kv_heads, keys], element)
            }),
            key_indices: when(KeyLists, &|| self.key_indices(q_batch, tokens)),
        }
    }

    /// Lists in no order, with repeats, -1 and indices past the cache. Some name no block.
    fn key_indices(&self, batch: usize, tokens: usize) -> Array {
        let Lists { block: (rows, keys), heads, dtype } = self.lists;
        let (places, blocks) = (3 + 170 / keys, self.keys.div_ceil(keys) as u64);
        // Its low half alone would name block 1.
        let far = if dtype == DType::I64 { (1i64 << 32) + 1 } else { i32::MAX.into() };
        let index = move |offset| match noise(6, offset, 16) as usize {
            _ if offset / places % 11 == 7 => -1.0,
            0 | 1 => -1.0,
            2 => far as f64,
            _ => noise(7, offset, blocks + 1),
        };
        Array::new(dtype, &[batch, heads, tokens.div_ceil(rows), places], index)
    }

    /// A tensor in a block format, whose elements are bytes.
    fn blocks(&self, salt: u64, mut shape: [usize; 4], format: DType, block_bytes: usize) -> Array {
        shape[3] = shape[3] / 32 * block_bytes;
        let pitch = shape[3] + 2 * usize::from(self.has(UnalignedInputs));
        let largest_code = if format == DType::Q8_0 { 128.0 } else { 8.0 };
        let byte = move |offset: usize| match offset % pitch % block_bytes {
            index @ 0..2 => {
                let size = 1.0 + noise(salt, offset - index, 1000) / 1000.0;
                let sign = 2.0 * noise(salt + 8, offset - index, 2) - 1.0;
                f16::from_f64(sign * size / largest_code).to_le_bytes()[index].into()
            }
            _ => noise(salt, offset, 256),
        };
        Array::new(format, &shape, byte).with_pitch(pitch)
    }

    /// Every type holds the elements exactly.
    fn input(&self, salt: u64, shape: [usize; 4], dtype: DType) -> Input {
        if let Some(block_bytes) = dtype.block_bytes() {
            let values = self.blocks(salt, shape, dtype, block_bytes);
            return Input { values, scales: None, zero_points: None };
        }
        let quantized = dtype == self.byte_dtype;
        let unit = if quantized { 1.0 } else { 0.25 };
        let values =
            Array::new(dtype, &shape, move |offset| (noise(salt, offset, 15) - 7.0) * unit);
        let rows =
            &if self.head_scales { [1, shape[1], 1] } else { [shape[0], shape[1], shape[2]] };
        // With only a few scales the values would lie on a lattice, which e4m3 rounds far better or
        // worse than real data.
        let scale = move |offset| (48.0 + noise(salt + 8, offset, 33)) / 256.0;
        let zero_point = move |offset| noise(salt + 16, offset, 3) - 1.0;
        Input {
            values: values.with_pitch(shape[3] + usize::from(self.has(UnalignedInputs))),
            scales: quantized.then(|| Array::new(DType::F32, rows, scale)),
            zero_points: (quantized && self.has(ZeroPoints))
                .then(|| Array::new(DType::I8, rows, zero_point)),
        }
    }

    /// # Safety
    /// Unless the problem is only planned, `place` returns device memory that holds the array.
    pub unsafe fn request(
        &self,
        arrays: &Arrays,
        place: &dyn Fn(&Array) -> u64,
    ) -> Attention<'static> {
        let tensor_at = |array: &Array, address: u64| {
            let Array { dtype, shape, strides, .. } = array;
            // SAFETY: the caller's promise.
            unsafe { Tensor::from_raw(address as _, *dtype, Device::Cuda, shape, strides) }.unwrap()
        };
        let tensor = |array: &Array| tensor_at(array, place(array));
        let output = |array: &Array| {
            let Array { dtype, shape, strides, .. } = array;
            // SAFETY: the caller's promise.
            unsafe { TensorMut::from_raw(place(array) as _, *dtype, Device::Cuda, shape, strides) }
                .unwrap()
        };
        let optional = |array: &Option<Array>| array.as_ref().map(tensor);
        let [q, k, v] = arrays.inputs.each_ref().map(|input| &input.values);
        let k_address = place(k);
        let v_address = if self.value_is_in_key() { k_address } else { place(v) };
        let (q, k, v) = (tensor(q), tensor_at(k, k_address), tensor_at(v, v_address));
        let mut call = Attention::new(q, k, v, output(&arrays.out));
        for (operand, input) in
            [&mut call.q, &mut call.k, &mut call.v].into_iter().zip(&arrays.inputs)
        {
            (operand.scales, operand.zero_points) =
                (optional(&input.scales), optional(&input.zero_points));
        }
        call.lse = arrays.lse.as_ref().map(output);
        call.attn_mask = optional(&arrays.mask);
        call.kv_lens = optional(&arrays.kv_lens);
        call.start_positions = optional(&arrays.start_positions);
        call.q_offsets = optional(&arrays.q_offsets);
        call.k_offsets = optional(&arrays.k_offsets);
        call.page_table = optional(&arrays.page_table);
        call.sinks = optional(&arrays.sinks);
        call.key_scores = optional(&arrays.key_scores);
        call.keep = self.has(KeyScores).then_some(if self.has(TopK) { KEEP } else { self.keys });
        call.key_indices = optional(&arrays.key_indices);
        call.index_block = if self.has(KeyLists) { self.lists.block } else { (1, 1) };
        call.is_causal = self.has(RightBound);
        call.window_left = self.has(LeftBound).then_some(WINDOW_LEFT as i64);
        call.softcap = self.has(Softcap).then_some(SOFTCAP);
        call.scale = Some(self.scale());
        call.precision = self.precision;
        call.batch_invariant = self.has(BatchInvariant);
        call
    }
}
