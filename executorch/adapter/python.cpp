// What the Python package calls, through ctypes. Private to it, and compiled only by it.

#include <custom_sdpa_executorch.hpp>
#include <memory>
#include <string>
#include <string_view>

#include "ops.h"

namespace custom_sdpa_executorch {

struct Outcome {
  int32_t status;
  const char* message;  // Valid until this thread's next call.
};

using SessionHandle = std::shared_ptr<custom_sdpa::KvSession>;

namespace {

Outcome ToOutcome(const Status& status) {
  thread_local std::string message;
  message = status.message();
  return {status.code(), message.c_str()};
}

// Python allocates the output in its final shape, which the library then checks.
class EagerOutput final : public Output {
 public:
  explicit EagerOutput(const Tensor& tensor) : tensor_(tensor) {}

  Result<Tensor> Resize(const Tensor& /*like*/) override { return {{}, tensor_}; }

 private:
  Tensor tensor_;
};

}  // namespace

extern "C" {

Outcome custom_sdpa_executorch_run(const char* name, const Argument* arguments, size_t count,
                                   const custom_sdpa_tensor* out) {
  EagerOutput output(*out);
  for (const Op* op : {&kCustomSdpa, &kSdpaWithKvCache, &kCustomQuantizedSdpa, &kUpdateCache,
                       &kUpdateCacheWithIndices, &kGeneralSdpa}) {
    if (std::string_view(name) == op->name) return ToOutcome(Run(*op, {arguments, count, output}));
  }
  return {CUSTOM_SDPA_UNSUPPORTED, "there is no such op"};
}

Outcome custom_sdpa_executorch_session_create(int64_t capacity, int32_t dtype,
                                              const int64_t* windows, size_t window_count,
                                              SessionHandle** session) {
  const auto created =
      custom_sdpa::KvSession::create({capacity, dtype, {windows, windows + window_count}});
  if (created.status.ok()) *session = new SessionHandle(created.value);
  return ToOutcome(created.status);
}

void custom_sdpa_executorch_session_destroy(SessionHandle* session) { delete session; }

void custom_sdpa_executorch_session_select(SessionHandle* session) { (*session)->select(); }

void custom_sdpa_executorch_session_reset(SessionHandle* session) { (*session)->reset(); }

int64_t custom_sdpa_executorch_session_length(SessionHandle* session) {
  return (*session)->length();
}

Outcome custom_sdpa_executorch_session_rewind(SessionHandle* session, int64_t length) {
  return ToOutcome((*session)->rewind(length));
}

}  // extern "C"

}  // namespace custom_sdpa_executorch
