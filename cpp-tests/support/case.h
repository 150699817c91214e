// Turns a short description of an attention problem into a call with seeded data.
#pragma once

#include <optional>
#include <vector>

#include "support/call.h"

namespace sdpa_test {

// Which of Q, K and V are stored [B,H,S,D] rather than [B,S,H,D]. `out` follows Q.
struct Layout {
  bool q_transposed = false;
  bool k_transposed = false;
  bool v_transposed = false;

  // One of the eight combinations.
  static Layout FromBits(int64_t bits) {
    return {(bits & 4) != 0, (bits & 2) != 0, (bits & 1) != 0};
  }
};

// How a tensor sits inside larger storage. What lies around it is NaN.
struct Margins {
  // Unused elements before and after each token's channels.
  int64_t before = 0;
  int64_t after = 0;
  // Unused tokens before and after each sequence.
  int64_t tokens = 0;
};

struct Mask {
  enum Pattern {
    // A finite value for every pair.
    kBias,
    // Hides single pairs at random.
    kScattered,
    // Hides whole stretches of keys, and a few whole rows.
    kBlocks,
    // Shows the keys from `first` up to `end`: padding, or a ring cache that is still filling.
    kRange,
  };

  Pattern pattern = kScattered;
  Dtype dtype = Dtype::kF32;
  bool per_batch = false;
  bool per_head = false;
  bool per_row = true;
  int64_t first = 0;
  int64_t end = 0;

  // One row of `kRange` for all rows, heads and sequences.
  static Mask Padding(Dtype dtype, int64_t first, int64_t end) {
    return {kRange, dtype, false, false, false, first, end};
  }
};

// Key lists, whose blocks are `Options::index_rows` by `Options::index_keys`.
struct Lists {
  enum Heads { kOne, kPerKvHead, kPerQueryHead };

  int64_t places = 1;
  Heads heads = kPerKvHead;
  // With -1 anywhere, duplicates, empty lists and blocks past the sequence's length. Otherwise a
  // list names distinct blocks of the sequence, and then -1 if there are too few.
  bool irregular = true;
};

enum class Scales { kPerToken, kPerHead };

struct Case : Options {
  static Case Shaped(int64_t batch, int64_t heads, int64_t kv_heads, int64_t rows, int64_t slots,
                     int64_t dim, Dtype dtype);
  // A causal copy, with its last row at the last slot.
  Case Causal() const;
  // A copy in which each list names blocks of `keys` keys for `list_rows` rows.
  Case Listed(int64_t list_rows, int64_t keys, const Lists& of) const;

  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t rows = 1;
  int64_t slots = 1;
  int64_t dim = 64;
  std::optional<int64_t> value_dim;
  // V is a view of K's first channels, with K's scales.
  bool latent = false;

  // The type of `out`, and of Q, K and V unless they are 8-bit.
  Dtype dtype = Dtype::kF32;
  std::optional<Dtype> query_dtype;
  std::optional<Dtype> cache_dtype;
  Scales scales = Scales::kPerToken;
  bool zero_points = false;

  Layout layout;
  Margins margins;

  // One per sequence, or empty. Giving `query_lens` packs the queries, and `rows` is not used.
  std::vector<int64_t> kv_lens;
  std::vector<int64_t> start_positions;
  std::vector<int64_t> query_lens;
  // Giving `key_lens` packs the keys, with `margins.tokens` that nobody owns at either end, and
  // `slots` is not used. `kv_lens` may then shorten each sequence's run.
  std::vector<int64_t> key_lens;
  Dtype index_dtype = Dtype::kInt32;
  int64_t page_size = 0;

  std::optional<Mask> mask;
  std::optional<Lists> lists;
  bool sinks = false;
  bool lse = false;
  // Draws the dynamic mask's scores from a few values.
  bool tied_scores = false;
  // Which of the valid keys and values are NaN. kPadding: those that a `kRange` mask hides.
  enum class Nans { kNone, kPadding, kLastKey, kAll } nans = Nans::kNone;
  uint64_t seed = 0;
};

// A copy of `spec` with one field changed.
template <typename Field, typename Owner, typename Value>
Case With(Case spec, Field Owner::* field, const Value& value) {
  spec.*field = value;
  return spec;
}

// A tensor of NaN with the shape [B,H,S,D], stored in either layout.
Tensor Heads(Dtype dtype, std::vector<int64_t> shape, bool transposed, Margins margins = {});

// Returns a copy of some tokens of a cache, in the standard layout, and leaves NaN in their place.
Tensor TakeOut(const Tensor& tokens);

// Gaussian inputs, with NaN in the outputs and in every slot past a sequence's length. A
// shared prefix is cut to sequence 0's length, and its whole pages are that sequence's.
Call Build(const Case& spec);

}  // namespace sdpa_test
