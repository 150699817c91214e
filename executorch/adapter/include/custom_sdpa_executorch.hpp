// The caches that programs on kvcache::update_and_attend keep outside their graphs.

#ifndef CUSTOM_SDPA_EXECUTORCH_HPP
#define CUSTOM_SDPA_EXECUTORCH_HPP

#include <custom_sdpa_executorch.h>

#include <cstdint>
#include <custom_sdpa.hpp>
#include <memory>
#include <vector>

namespace custom_sdpa {

struct KvSessionOptions {
  // The most tokens that a sequence can have.
  int64_t capacity = 0;
  // How keys and values are stored: F32, F16 or BF16; or INT8 or FP8_E4M3, with a scale a token.
  int32_t dtype = CUSTOM_SDPA_F32;
  // Repeated over the layers. 0 is a flat layer; n is a ring, whose rows see their last n tokens.
  std::vector<int64_t> windows = {0};
};

// The KV caches of one conversation. Layers, heads and batch size are those of its first step.
// Any thread may use it, and calls take turns.
class KvSession {
 public:
  static Result<std::shared_ptr<KvSession>> create(const KvSessionOptions& options);

  virtual ~KvSession() = default;

  // Methods that this thread runs use this session, until it is destroyed or another is selected.
  virtual void select() = 0;

  // The tokens that every layer holds: the position at which the next step starts.
  virtual int64_t length() const = 0;

  // Forgets the tokens from position `length` on. A ring can go back by at least its window from
  // the longest that it has been. A refusal changes nothing.
  virtual Status rewind(int64_t length) = 0;

  // Forgets every token, and frees the caches.
  virtual void reset() = 0;
};

}  // namespace custom_sdpa

#endif  // CUSTOM_SDPA_EXECUTORCH_HPP
