#include "ops.h"

#include <algorithm>
#include <atomic>

#include "context.h"

namespace custom_sdpa_executorch {
namespace {

std::atomic<uint64_t> calls_served{0};

bool Fits(Argument::Kind kind, char letter) {
  switch (kind) {
    case Argument::Kind::kNone:
      return letter >= 'A' && letter <= 'Z';
    case Argument::Kind::kTensor:
      return letter == 't' || letter == 'T';
    case Argument::Kind::kInteger:
      return letter == 'i' || letter == 'I' || letter == 'r' || letter == 'R';
    case Argument::Kind::kReal:
      return letter == 'r' || letter == 'R';
    case Argument::Kind::kBool:
      return letter == 'b' || letter == 'B';
    case Argument::Kind::kText:
      return letter == 's' || letter == 'S';
    default:
      return false;
  }
}

bool FitsSchema(const Op& op, const Call& call) {
  if (call.Count() < op.signature.size()) return false;
  const size_t flags = call.Count() - op.signature.size();
  if (flags > std::min<size_t>(op.flag_count, 1) && flags != op.flag_count) return false;
  for (size_t i = 0; i < call.Count(); ++i) {
    if (!Fits(call.KindOf(i), i < op.signature.size() ? op.signature[i] : 'B')) return false;
  }
  return true;
}

}  // namespace

Status SchemaMismatch() {
  return Invalid("the number or the types of the arguments fit no known schema");
}

Status Run(const Op& op, const Call& call) {
  if (!FitsSchema(op, call)) return SchemaMismatch();
  custom_sdpa_context* context = nullptr;
  Status status = Status::from(GetContext(&context));
  if (status.ok()) status = op.run(context, call);
  if (status.ok()) calls_served.fetch_add(1, std::memory_order_relaxed);
  return status;
}

uint64_t CallsServed() { return calls_served.load(std::memory_order_relaxed); }

}  // namespace custom_sdpa_executorch
