// Puts what an uninitialised or shared cache may hold into a call's keys and values.
#pragma once

#include "support/call.h"

namespace sdpa_test {

// kHuge is the largest finite number of the type, with either sign.
enum class Garbage { kNan, kInfinity, kHuge };

inline constexpr std::array kGarbage{Garbage::kNan, Garbage::kInfinity, Garbage::kHuge};

const char* Name(Garbage garbage);

enum class Operands { kKey, kValue, kBoth };

// Overwrites one token of sequence `b`. In an 8-bit cache the garbage goes into the token's scale,
// if it has its own, and a NaN also into e4m3 elements. A token of a shared prefix is
// overwritten in every sequence.
void PutGarbage(const Call& call, int64_t b, int64_t kv_head, int64_t key, Garbage garbage,
                Operands operands = Operands::kBoth);

// Overwrites every key and value that no row sees, and the key scores that no row could select.
// Returns the number of tokens overwritten.
int64_t PutGarbageInHiddenKeys(const Call& call, Garbage garbage);

}  // namespace sdpa_test
