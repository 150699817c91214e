#include "tests/families.h"

namespace sdpa_test {

std::vector<Case> KernelFamilies() {
  std::vector<Case> cases;
  for (const auto& [rows, slots] : {std::pair(1, 1200), {4, 400}, {140, 400}}) {
    const auto shaped = [rows = rows, slots = slots](Dtype dtype, int64_t dim) {
      return With(Case::Shaped(1, 2, 1, rows, slots, dim, dtype).Causal(), &Case::lse, true);
    };
    // A GPU gives small calls to its decode kernel where its prefill kernel is a slow one, unless
    // the choice must not depend on the batch.
    const auto pinned = [](const Case& spec) {
      return With(spec, &Case::batch_invariant, spec.rows > 64);
    };
    const Case f32 = pinned(shaped(Dtype::kF32, 64));
    const Case f16 = shaped(Dtype::kF16, 64);
    const Case bf16 = shaped(Dtype::kBf16, 128);
    Case int8_inputs = With(f32, &Case::zero_points, true);
    int8_inputs.query_dtype = int8_inputs.cache_dtype = Dtype::kInt8;
    cases.insert(cases.end(),
                 {f32, f16, bf16, shaped(Dtype::kF16, 256), shaped(Dtype::kBf16, 33),
                  With(bf16, &Case::layout, Layout::FromBits(7)), With(f16, &Case::softcap, 20.0),
                  pinned(With(bf16, &Case::page_size, 16)), pinned(With(f16, &Case::page_size, 5)),
                  pinned(With(f16, &Case::cache_dtype, Dtype::kInt8)),
                  pinned(With(bf16, &Case::cache_dtype, Dtype::kE4m3)), int8_inputs,
                  With(bf16, &Case::keep, slots), With(bf16, &Case::keep, 150),
                  With(f32, &Case::keep, 150)});
  }
  // The base decode kernels take one tile of rows or several, and have a path for each kind of
  // scales.
  for (const int64_t rows : {4, 14}) {
    Case step =
        With(Case::Shaped(1, 4, 1, rows, 640, 128, Dtype::kBf16).Causal(), &Case::lse, true);
    step.page_size = 16;
    const Case bytes = With(step, &Case::cache_dtype, Dtype::kE4m3);
    cases.insert(cases.end(), {step, bytes, With(bytes, &Case::scales, Scales::kPerHead)});
  }
  // On Hopper, heads over 256 have one kernel for all but the fewest rows.
  const Case large =
      With(Case::Shaped(1, 2, 1, 20, 400, 272, Dtype::kBf16).Causal(), &Case::lse, true);
  cases.insert(cases.end(), {large, With(large, &Case::dtype, Dtype::kF16),
                             With(large, &Case::cache_dtype, Dtype::kE4m3)});
  uint64_t seed = 0;
  for (Case& spec : cases) spec.seed = ++seed;
  return cases;
}

void Multiply(const Tensor& tensor, const Quantization& quant, double factor) {
  const Tensor& target = quant.scale ? quant.scale : tensor;
  target.Fill([&](Index at) { return factor * target.At(at); });
}

}  // namespace sdpa_test
