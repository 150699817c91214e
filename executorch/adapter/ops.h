// The ops as calls of the library, for programs and for eager PyTorch alike.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "call.h"

namespace custom_sdpa_executorch {

struct Op {
  const char* name;
  // A letter for each argument, up to the seq-dim flags: t tensor, i integer, r real, b bool,
  // s string. A capital also accepts None.
  std::string_view signature;
  // A call ends in no seq-dim flag, in one for all tensors, or in this many.
  size_t flag_count;
  Status (*run)(custom_sdpa_context*, const Call&);
};

// llama_ops.cpp
extern const Op kCustomSdpa;
extern const Op kSdpaWithKvCache;
extern const Op kCustomQuantizedSdpa;
extern const Op kUpdateCache;
extern const Op kUpdateCacheWithIndices;
// general_sdpa.cpp
extern const Op kGeneralSdpa;
// kv_session.cpp
extern const Op kUpdateAndAttend;

Status SchemaMismatch();

// Checks the arguments against the op's signature, runs it, and counts the call.
Status Run(const Op& op, const Call& call);

uint64_t CallsServed();

}  // namespace custom_sdpa_executorch
