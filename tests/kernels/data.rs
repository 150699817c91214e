//! Random tensors that end at a guard page, and know their exact values.

use custom_sdpa::{DType, Device, E4m3, Operand, Tensor, TensorMut, bf16, f16};
use fastrand::Rng;

use crate::guarded::Guarded;

/// `[1,H,S,D]`, stored as that or as `[1,S,H,D]`.
pub struct Data {
    /// Row-major, dequantised.
    pub exact: Vec<f64>,
    memory: Guarded,
    dtype: DType,
    shape: [usize; 4],
    strides: [usize; 4],
    scales: Vec<f32>,
    zero_points: Vec<i8>,
}

impl Data {
    /// Tokens from `valid` on are NaN, or have NaN scales.
    pub fn random(
        rng: &mut Rng,
        dtype: DType,
        [heads, tokens, size]: [usize; 3],
        valid: usize,
        heads_first: bool,
    ) -> Self {
        let strides =
            if heads_first { [0, tokens * size, size, 1] } else { [0, size, heads * size, 1] };
        let (width, range) = match dtype {
            DType::F32 => (4, 1.0),
            DType::F16 | DType::Bf16 => (2, 1.0),
            _ => (1, 80.0),
        };
        let (mut exact, mut scales, mut zero_points) = (Vec::new(), Vec::new(), Vec::new());
        let mut bytes = vec![0; heads * tokens * size * width];
        for (head, token) in (0..heads * tokens).map(|row| (row / tokens, row % tokens)) {
            let poison = if token < valid { 1.0 } else { f32::NAN };
            let scale = if width == 1 { poison * (0.5 + rng.f32()) / range } else { 1.0 };
            let zero_point = if dtype == DType::I8 { rng.i8(-30..30) } else { 0 };
            for channel in 0..size {
                let value = (rng.f32() * 3.4 - 1.7) * range * poison;
                let at = (head * strides[1] + token * strides[2] + channel) * width;
                encode(dtype, value, &mut bytes[at..at + width]);
                exact
                    .push((decode(dtype, &bytes[at..]) - f64::from(zero_point)) * f64::from(scale));
            }
            scales.push(scale);
            zero_points.push(zero_point);
        }
        Self {
            exact,
            memory: Guarded::new(&bytes),
            dtype,
            shape: [1, heads, tokens, size],
            strides,
            scales,
            zero_points,
        }
    }

    /// Replaces each element of a float tensor by `new(token, channel, old)`. In an 8-bit tensor it
    /// replaces each token's scale, as channel 0.
    pub fn edit(&mut self, mut new: impl FnMut(usize, usize, f32) -> f32) {
        let [_, _, tokens, size] = self.shape;
        for (row, exact) in self.exact.chunks_mut(size).enumerate() {
            let (head, token) = (row / tokens, row % tokens);
            let width = match self.dtype {
                DType::F32 => 4,
                DType::F16 | DType::Bf16 => 2,
                _ => 1,
            };
            // SAFETY: the memory holds every row.
            let bytes = unsafe {
                let start = (head * self.strides[1] + token * self.strides[2]) * width;
                std::slice::from_raw_parts_mut(self.memory.data.add(start), size * width)
            };
            if width == 1 {
                self.scales[row] = new(token, 0, self.scales[row]);
            }
            for (channel, (exact, bytes)) in
                exact.iter_mut().zip(bytes.chunks_mut(width)).enumerate()
            {
                if width > 1 {
                    encode(self.dtype, new(token, channel, *exact as f32), bytes);
                }
                *exact = (decode(self.dtype, bytes) - f64::from(self.zero_points[row]))
                    * f64::from(self.scales[row]);
            }
        }
    }

    pub fn operand(&self) -> Operand<'_> {
        // SAFETY: the memory was laid out by this shape and these strides.
        let values = unsafe {
            Tensor::from_raw(
                self.memory.data.cast(),
                self.dtype,
                Device::Host,
                &self.shape,
                &self.strides,
            )
        };
        let mut operand = Operand::from(values.unwrap());
        if matches!(self.dtype, DType::I8 | DType::E4m3) {
            operand.scales = Some(Tensor::new(&self.scales, &self.shape[..3]).unwrap());
        }
        if self.dtype == DType::I8 {
            operand.zero_points = Some(Tensor::new(&self.zero_points, &self.shape[..3]).unwrap());
        }
        operand
    }

    pub fn output(&mut self) -> TensorMut<'_> {
        // SAFETY: as above, and `self` is borrowed.
        unsafe {
            TensorMut::from_raw(
                self.memory.data.cast(),
                self.dtype,
                Device::Host,
                &self.shape,
                &self.strides,
            )
        }
        .unwrap()
    }

    /// What a float tensor holds now, row-major.
    pub fn values(&self) -> Vec<f64> {
        let ([_, _, tokens, size], width) =
            (self.shape, if self.dtype == DType::F32 { 4 } else { 2 });
        // SAFETY: the memory holds every element.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.memory.data, self.exact.len() * width) };
        let at = |i: usize| {
            i / (tokens * size) * self.strides[1] + i / size % tokens * self.strides[2] + i % size
        };
        (0..self.exact.len()).map(|i| decode(self.dtype, &bytes[at(i) * width..])).collect()
    }
}

fn encode(dtype: DType, value: f32, to: &mut [u8]) {
    match dtype {
        DType::F32 => to.copy_from_slice(&value.to_ne_bytes()),
        DType::F16 => to.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
        DType::Bf16 => to.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
        DType::E4m3 => to[0] = E4m3::from_f32(value).0,
        _ => to[0] = value as i8 as u8,
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F32 => f32::from_ne_bytes(*bytes.first_chunk().unwrap()).into(),
        DType::F16 => f16::from_ne_bytes(*bytes.first_chunk().unwrap()).into(),
        DType::Bf16 => bf16::from_ne_bytes(*bytes.first_chunk().unwrap()).into(),
        DType::E4m3 => E4m3(bytes[0]).to_f32().into(),
        _ => (bytes[0] as i8).into(),
    }
}
