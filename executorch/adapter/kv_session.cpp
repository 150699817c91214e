// kvcache::update_and_attend, and the sessions that own its caches. A kernel cannot reach the
// registry through which ExecuTorch's delegates find theirs.

#include <algorithm>
#include <custom_sdpa_executorch.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "layer_cache.h"
#include "ops.h"
#include "tensor_buffer.h"

namespace custom_sdpa_executorch {
namespace {

// The library takes dimensions below 2^31, and sees a ring three times over.
constexpr int64_t kMaxCapacity = int64_t{1} << 29;

// Tokens go to the end of the cache, so positions that say otherwise are a caller's mistake.
// Positions of several components, as in multimodal RoPE, do not count tokens.
Status CheckPositions(const Tensor& position, int64_t rows, int64_t length) {
  const bool is_integer =
      position.dtype == CUSTOM_SDPA_INT64 || position.dtype == CUSTOM_SDPA_INT32;
  if (!is_integer || position.ndim < 1 || position.ndim > 2 || position.shape[0] != rows) {
    return Invalid("position must be int32 or int64, with a row for each of the " +
                   std::to_string(rows) + " tokens");
  }
  if (position.ndim == 2 && position.shape[1] != 1) return {};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t offset = row * position.strides[0];
    const int64_t given = position.dtype == CUSTOM_SDPA_INT64
                              ? static_cast<const int64_t*>(position.data)[offset]
                              : static_cast<const int32_t*>(position.data)[offset];
    if (given != length + row) {
      return Invalid("position[" + std::to_string(row) + "] is " + std::to_string(given) +
                     ", but the layer holds " + std::to_string(length) +
                     " tokens; rewind or reset the session to go back");
    }
  }
  return {};
}

// Points `tensor` at a copy in `buffer`, unless it has the type `dtype` already.
Status Cast(Tensor& tensor, int32_t dtype, TensorBuffer& buffer) {
  if (tensor.dtype == dtype) return {};
  if (Status status = buffer.Resize(dtype, ShapeOf(tensor)); !status.ok()) return status;
  ConvertFloats(tensor, buffer.tensor());
  tensor = buffer.tensor();
  return {};
}

class Session final : public custom_sdpa::KvSession, public std::enable_shared_from_this<Session> {
 public:
  explicit Session(custom_sdpa::KvSessionOptions options) : options_(std::move(options)) {}

  static std::weak_ptr<Session>& Selected() {
    thread_local std::weak_ptr<Session> selected;
    return selected;
  }

  void select() override { Selected() = weak_from_this(); }

  int64_t length() const override {
    const std::lock_guard lock(mutex_);
    return ShortestLayer();
  }

  Status rewind(int64_t length) override {
    const std::lock_guard lock(mutex_);
    const std::string refusal = "cannot rewind to " + std::to_string(length) + ": ";
    if (length < 0 || length > ShortestLayer()) {
      return Invalid(refusal + "the session holds " + std::to_string(ShortestLayer()) + " tokens");
    }
    for (const auto& [id, layer] : layers_) {
      if (!layer.CanRewind(length)) {
        return Invalid(refusal + "the ring of layer " + std::to_string(id) +
                       " has overwritten that position's window");
      }
    }
    for (auto& [id, layer] : layers_) layer.Rewind(length);
    return {};
  }

  void reset() override {
    const std::lock_guard lock(mutex_);
    layers_.clear();
  }

  Status Attend(custom_sdpa_context* context, int64_t layer_id, const Tensor& position, Step step) {
    const std::lock_guard lock(mutex_);
    const int64_t window = options_.windows[layer_id % options_.windows.size()];
    LayerCache& layer =
        layers_.try_emplace(layer_id, options_.dtype, options_.capacity, window).first->second;
    const Tensor out = step.out;
    Status status = CheckPositions(position, step.q.shape[2], layer.length());
    if (status.ok()) status = MatchTypes(step);
    if (status.ok()) status = layer.AppendAndAttend(context, step);
    if (status.ok() && step.out.dtype != out.dtype) ConvertFloats(step.out, out);
    return status;
  }

 private:
  int64_t ShortestLayer() const {
    int64_t shortest = layers_.empty() ? 0 : options_.capacity;
    for (const auto& [id, layer] : layers_) shortest = std::min(shortest, layer.length());
    return shortest;
  }

  // The op lets the inputs, the cache and the output each have a type of their own. The library
  // quantises as it appends, but converts no floats; and it takes q and out in one type, which
  // beside a float cache is that cache's or f32.
  Status MatchTypes(Step& step) {
    const int32_t stored = options_.dtype;
    if (IsFloat(stored)) {
      if (Status status = Cast(step.k, stored, k_); !status.ok()) return status;
      if (Status status = Cast(step.v, stored, v_); !status.ok()) return status;
    }
    if (step.q.dtype == step.out.dtype && (step.q.dtype == stored || Is8Bit(stored))) return {};
    if (step.out.dtype != CUSTOM_SDPA_F32) {
      if (Status status = out_.Resize(CUSTOM_SDPA_F32, ShapeOf(step.out)); !status.ok()) {
        return status;
      }
      step.out = out_.tensor();
    }
    return Cast(step.q, CUSTOM_SDPA_F32, q_);
  }

  const custom_sdpa::KvSessionOptions options_;
  mutable std::mutex mutex_;
  std::map<int64_t, LayerCache> layers_;
  TensorBuffer q_, k_, v_, out_;  // For MatchTypes.
};

// The arguments are q, k, v, position, layer_id, scale and out_dtype, which `out` has already.
Status UpdateAndAttend(custom_sdpa_context* context, const Call& call) {
  const std::shared_ptr<Session> session = Session::Selected().lock();
  if (!session) return Invalid("no KvSession is selected on this thread");
  const int64_t layer_id = call.Integer(4);
  if (layer_id < 0) return Invalid("layer_id is " + std::to_string(layer_id));

  const Tensor q = call.TensorAt(0), k = call.TensorAt(1), v = call.TensorAt(2);
  for (const Tensor* tensor : {&q, &k, &v}) {
    if (tensor->ndim != 4 || !IsFloat(tensor->dtype) || tensor->shape[0] != q.shape[0] ||
        tensor->shape[2] != q.shape[2]) {
      return Invalid("q, k and v must be f32, f16 or bf16 [B,H,S,D], with one B and one S");
    }
  }
  Tensor like = q;
  like.shape[3] = v.shape[3];
  const auto [status, out] = call.ResizeOutput(like);
  if (!status.ok()) return status;
  if (!IsFloat(out.dtype)) return Invalid("out_dtype must be f32, f16 or bf16");
  return session->Attend(context, layer_id, call.TensorAt(3), {q, k, v, out, call.Real(5)});
}

Status CheckOptions(const custom_sdpa::KvSessionOptions& options) {
  if (options.capacity < 1 || options.capacity > kMaxCapacity) {
    return Invalid("capacity is " + std::to_string(options.capacity) + "; expected 1 to " +
                   std::to_string(kMaxCapacity));
  }
  if (!IsFloat(options.dtype) && !Is8Bit(options.dtype)) {
    return Invalid("a session's dtype must be f32, f16, bf16, int8 or e4m3");
  }
  const auto& windows = options.windows;
  if (windows.empty() || *std::min_element(windows.begin(), windows.end()) < 0) {
    return Invalid("windows must hold at least one size, and no negative one; 0 is a flat layer");
  }
  return {};
}

}  // namespace

constexpr Op kUpdateAndAttend{"update_and_attend", "ttttiri", 0, UpdateAndAttend};

}  // namespace custom_sdpa_executorch

custom_sdpa::Result<std::shared_ptr<custom_sdpa::KvSession>> custom_sdpa::KvSession::create(
    const KvSessionOptions& options) {
  if (Status status = custom_sdpa_executorch::CheckOptions(options); !status.ok()) return {status};
  return {{}, std::make_shared<custom_sdpa_executorch::Session>(options)};
}
