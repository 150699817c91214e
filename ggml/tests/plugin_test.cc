// The plug-in as llama.cpp meets it: through ggml's own CPU device. Run from the repository's root.
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <thread>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"

namespace {

constexpr int kHeads = 4;
constexpr int kKeys = 2048;
constexpr int kSize = 64;

template <typename Function>
Function* Procedure(ggml_backend_reg_t registry, const char* name) {
  return reinterpret_cast<Function*>(ggml_backend_reg_get_proc_address(registry, name));
}

class Plugin : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    ggml_backend_load_all();
    registry_ = ggml_backend_load("build/ggml/libggml-custom-sdpa.so");
  }

  void SetUp() override { ASSERT_NE(registry_, nullptr); }

  static uint64_t Served() {
    return Procedure<uint64_t()>(registry_, "custom_sdpa_served_count")();
  }

  static ggml_backend_ptr Cpu() {
    return ggml_backend_ptr(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  }

  template <typename Argument>
  static void Set(const ggml_backend_ptr& backend, const char* function, Argument value) {
    auto* registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend.get()));
    Procedure<void(ggml_backend_t, Argument)>(registry, function)(backend.get(), value);
  }

  // Two layers of attention, with another op after each. Keys are 0 and value j is j % 16, and row
  // r sees the keys j for which j % 16 <= r. Each output must be r / 2, doubled by the op after it.
  static void CheckTwoLayers(const ggml_backend_ptr& backend, int rows, float max_bias = 0) {
    const ggml_context_ptr owner(
        ggml_init({ggml_graph_overhead() + 64 * ggml_tensor_overhead(), nullptr, true}));
    ggml_context* context = owner.get();
    ggml_tensor* q = ggml_new_tensor_3d(context, GGML_TYPE_F32, kSize, kHeads, rows);
    ggml_tensor* k = ggml_new_tensor_3d(context, GGML_TYPE_Q8_0, kSize, kKeys, 2);
    ggml_tensor* v = ggml_new_tensor_3d(context, GGML_TYPE_F32, kSize, kKeys, 2);
    ggml_tensor* mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, kKeys, rows);
    ggml_tensor* out = q;
    for (int layer = 0; layer < 2; ++layer) {
      out = ggml_flash_attn_ext(context, ggml_permute(context, out, 0, 2, 1, 3), k, v, mask, 1,
                                max_bias, 0);
      out = ggml_scale(context, out, 2);
    }
    ggml_cgraph* graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, out);
    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context, backend.get()));
    ggml_backend_buffer_clear(memory.get(), 0);
    for (int64_t i = 0; i < ggml_nelements(v); ++i)
      static_cast<float*>(v->data)[i] = static_cast<float>(i / kSize % 16);
    for (int64_t i = 0; i < ggml_nelements(mask); ++i)
      static_cast<ggml_fp16_t*>(mask->data)[i] =
          ggml_fp32_to_fp16(i % 16 <= i / kKeys ? 0 : -INFINITY);

    ASSERT_EQ(ggml_backend_graph_compute(backend.get(), graph), GGML_STATUS_SUCCESS);
    for (int64_t i = 0; i < ggml_nelements(out); ++i) {
      const int64_t row = i / kSize / kHeads;
      ASSERT_NEAR(static_cast<float*>(out->data)[i], row, 1e-3) << "element " << i;
    }
    EXPECT_EQ(out->src[0]->op, GGML_OP_FLASH_ATTN_EXT) << "the caller's graph was changed";
  }

  static inline ggml_backend_reg_t registry_;
};

TEST_F(Plugin, ServesTheCpuDeviceOnAnyNumberOfThreads) {
  const ggml_backend_ptr backend = Cpu();
  EXPECT_STREQ(ggml_backend_dev_name(ggml_backend_get_device(backend.get())), "CPU");
  for (const int threads : {1, 2, 5, 2}) {
    Set(backend, "ggml_backend_set_n_threads", threads);
    for (const int rows : {1, 16}) {
      const uint64_t before = Served();
      CheckTwoLayers(backend, rows);
      EXPECT_EQ(Served() - before, 2U);
    }
  }
}

TEST_F(Plugin, BackEndsRunSideBySide) {
  const uint64_t before = Served();
  std::thread other([] { CheckTwoLayers(Cpu(), 16); });
  CheckTwoLayers(Cpu(), 3);
  other.join();
  EXPECT_EQ(Served() - before, 4U);
}

TEST_F(Plugin, LeavesAlibiAndTheReferenceToGgml) {
  const uint64_t before = Served();
  const ggml_backend_ptr backend = Cpu();
  CheckTwoLayers(backend, 3, 8);
  Set(backend, "ggml_backend_cpu_set_use_ref", true);
  CheckTwoLayers(backend, 3);
  EXPECT_EQ(Served(), before);
}

TEST_F(Plugin, LoadingItAgainChangesNothing) {
  EXPECT_EQ(ggml_backend_load("build/ggml/libggml-custom-sdpa.so"), registry_);
  const uint64_t before = Served();
  CheckTwoLayers(Cpu(), 1);
  EXPECT_EQ(Served() - before, 2U);
}

TEST_F(Plugin, StandsAsideInAnotherGgml) {
  testing::internal::CaptureStderr();
  EXPECT_EQ(ggml_backend_load("build/ggml/for-another-ggml.so"), nullptr);
  const std::string message = testing::internal::GetCapturedStderr();
  EXPECT_NE(message.find("built for ggml 0.0.1"), std::string::npos) << message;
  EXPECT_NE(message.find(ggml_version()), std::string::npos) << message;
}

}  // namespace
