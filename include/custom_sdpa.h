/* custom-sdpa: exact, fast scaled dot-product attention on CPUs and CUDA.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Functions return a status, and custom_sdpa_last_error() says why it is not CUSTOM_SDPA_OK.
 * Everything is checked before anything is written. The one thing that cannot be checked is up to
 * you: a pointer is NULL, or points to what its type and its descriptor say.
 *
 * The last dimension of queries, keys, values and outputs is contiguous; other strides are free.
 * On CUDA a call queues work on the context's stream and returns. It can be captured in a graph.
 *
 * Structs that start with struct_size grow only at the end, and zero there means "as before".
 *
 * Generated from src/ffi by `UPDATE_HEADER=1 cargo test --test header`. */
/* clang-format off */

#ifndef CUSTOM_SDPA_H
#define CUSTOM_SDPA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * Status: success.
 */
#define CUSTOM_SDPA_OK 0

/**
 * Status: the call is wrong.
 */
#define CUSTOM_SDPA_INVALID_ARGUMENT 1

/**
 * Status: the call is right, but this build or device cannot serve it.
 */
#define CUSTOM_SDPA_UNSUPPORTED 2

/**
 * Status: memory could not be had.
 */
#define CUSTOM_SDPA_OUT_OF_MEMORY 3

/**
 * Status: the CUDA driver is absent, or reported a failure.
 */
#define CUSTOM_SDPA_DEVICE_ERROR 4

/**
 * Status: a fault in this library.
 */
#define CUSTOM_SDPA_INTERNAL_ERROR 5

/**
 * The dtypes are PyTorch's and ExecuTorch's ScalarType codes.
 */
#define CUSTOM_SDPA_INT8 1

#define CUSTOM_SDPA_INT32 3

#define CUSTOM_SDPA_INT64 4

#define CUSTOM_SDPA_F16 5

#define CUSTOM_SDPA_F32 6

#define CUSTOM_SDPA_BOOL 11

#define CUSTOM_SDPA_BF16 15

#define CUSTOM_SDPA_FP8_E4M3 24

/**
 * ggml's block formats, for caches: 32 values in 18 or 34 bytes. An element is a byte, so the
 * last dimension is a row's bytes. The address and the strides are even.
 */
#define CUSTOM_SDPA_Q4_0 104

#define CUSTOM_SDPA_Q8_0 108

/**
 * Device: the CPU.
 */
#define CUSTOM_SDPA_HOST 0

/**
 * Device: an NVIDIA GPU.
 */
#define CUSTOM_SDPA_CUDA 1

/**
 * Precision: nothing is quantised that the caller did not quantise.
 */
#define CUSTOM_SDPA_PRECISION_EXACT 0

/**
 * Precision: Q*K in int8 (SageAttention).
 */
#define CUSTOM_SDPA_PRECISION_INT8 1

/**
 * Precision: Q*K in int8 and P*V in fp8 (SageAttention 2). Hopper alone.
 */
#define CUSTOM_SDPA_PRECISION_INT8_FP8 2

/**
 * Precision: both products in fp8. Hopper alone.
 */
#define CUSTOM_SDPA_PRECISION_FP8 3

/**
 * flags: a row sees no key past its own position.
 */
#define CUSTOM_SDPA_CAUSAL 1

/**
 * flags: scale is given.
 */
#define CUSTOM_SDPA_HAS_SCALE 2

/**
 * flags: start_pos is given.
 */
#define CUSTOM_SDPA_HAS_START_POS 4

/**
 * flags: window_left is given.
 */
#define CUSTOM_SDPA_HAS_WINDOW_LEFT 8

/**
 * flags: window_right is given.
 */
#define CUSTOM_SDPA_HAS_WINDOW_RIGHT 16

/**
 * flags: a sequence's result must not depend on the rest of the batch. Always so on the CPU,
 * except beside a shared prefix.
 */
#define CUSTOM_SDPA_BATCH_INVARIANT 32

/**
 * built_with: custom_sdpa_gemm_out works.
 */
#define CUSTOM_SDPA_BUILT_WITH_BLAS 1

/**
 * built_with: the CUDA kernels are there.
 */
#define CUSTOM_SDPA_BUILT_WITH_CUDA 2

/**
 * Owns the threads, scratch and kernels of one device. It serves one call at a time, from any
 * thread. Wherever a function takes one, NULL is the process-wide CPU context, at which
 * concurrent callers take turns.
 */
typedef struct custom_sdpa_context custom_sdpa_context;

/**
 * Describes memory that the caller owns.
 */
typedef struct custom_sdpa_tensor {
  /**
   * Aligned to an element.
   */
  void *data;
  /**
   * One of the dtypes above.
   */
  int32_t dtype;
  /**
   * CUSTOM_SDPA_HOST or CUSTOM_SDPA_CUDA; must be the context's.
   */
  int16_t device;
  /**
   * 1 to 4; elements of shape and strides past it are ignored.
   */
  int16_t ndim;
  int64_t shape[4];
  /**
   * In elements.
   */
  int64_t strides[4];
} custom_sdpa_tensor;

/**
 * An attention call. Zero it, set struct_size, q, k, v and out, and then what you need.
 * Every tensor is on the context's device. Lengths, positions and pages are int32 or int64.
 */
typedef struct custom_sdpa_attention_args {
  /**
   * sizeof(custom_sdpa_attention_args).
   */
  uint32_t struct_size;
  /**
   * Any of the flags above. A field that has a flag must be zero without it.
   */
  uint32_t flags;
  /**
   * [B,Hq,Sq,D]. Each of q, k and v has out's type, or is int8 or e4m3 with scales. k and v may
   * also be in a block format, or be f16 or bf16 where out is f32.
   */
  const custom_sdpa_tensor *q;
  /**
   * [B,Hkv,Sk,D], or [pages,Hkv,page size,D] with page_table. Hq is a multiple of Hkv.
   */
  const custom_sdpa_tensor *k;
  /**
   * As k, with a last dimension Dv of its own.
   */
  const custom_sdpa_tensor *v;
  /**
   * [B,Hq,Sq,Dv]: f32, f16 or bf16.
   */
  const custom_sdpa_tensor *out;
  /**
   * Receives each row's natural log-sum-exp: f32 [B,Hq,Sq].
   */
  const custom_sdpa_tensor *lse;
  /**
   * Additive (of any float type) or bool (true: visible); broadcast against [B,Hq,Sq,Sk] from
   * the right.
   */
  const custom_sdpa_tensor *attn_mask;
  /**
   * Multiplies Q*K; 1/sqrt(D) by default.
   */
  double scale;
  /**
   * The position of row 0, of any value. By default kv_lens - Sq with kv_lens, else 0.
   */
  int64_t start_pos;
  /**
   * [B]: a start_pos for each sequence.
   */
  const custom_sdpa_tensor *start_positions;
  /**
   * [B]: how many keys of each sequence are valid.
   */
  const custom_sdpa_tensor *kv_lens;
  /**
   * [B+1]: sequence b owns tokens q_offsets[b] to q_offsets[b+1] of q, out, lse and attn_mask,
   * whose batch size is then 1.
   */
  const custom_sdpa_tensor *q_offsets;
  /**
   * [B,pages per sequence]: the pages of k and v that hold each sequence's keys, in order.
   */
  const custom_sdpa_tensor *page_table;
  /**
   * A row at position p sees no key before p - window_left.
   */
  int64_t window_left;
  /**
   * A row at position p sees no key past p + window_right.
   */
  int64_t window_right;
  /**
   * c in score = c * tanh(score / c); 0 for none.
   */
  double softcap;
  /**
   * [Hq], f32 or out's type: one more logit for each head, which carries no value.
   */
  const custom_sdpa_tensor *sinks;
  /**
   * An 8-bit element x stands for (x - zero point) * scale. Scales are f32, broadcast from the
   * left against their tensor's first three dimensions: [1], [B,H], [B,H,S] or [B,H,S,1].
   * Those of q may also have Hkv heads.
   */
  const custom_sdpa_tensor *q_scales;
  const custom_sdpa_tensor *k_scales;
  const custom_sdpa_tensor *v_scales;
  /**
   * Optional, beside int8 values: int8, broadcast like the scales.
   */
  const custom_sdpa_tensor *q_zero_points;
  const custom_sdpa_tensor *k_zero_points;
  const custom_sdpa_tensor *v_zero_points;
  /**
   * [B,Hkv,Sk], f32 or out's type: the dynamic mask. Each row keeps the best-scoring keys among
   * those that it may see, the earlier on a tie, and adds their scores to its logits.
   */
  const custom_sdpa_tensor *key_scores;
  /**
   * How many keys each row keeps.
   */
  int64_t keep;
  /**
   * A CUSTOM_SDPA_PRECISION_* value.
   */
  int64_t precision;
  /**
   * Used in place of the context's own scratch. It needs no alignment or contents.
   */
  void *workspace;
  /**
   * In bytes; at least what custom_sdpa_workspace_size reports.
   */
  size_t workspace_size;
  /**
   * [B+1]: sequence b owns keys k_offsets[b] to k_offsets[b+1] of k and v, whose batch size is
   * then 1. They place the rows as kv_lens do. Not beside page_table, attn_mask or key_scores.
   */
  const custom_sdpa_tensor *k_offsets;
  /**
   * From 0 to 1: drops weights after the softmax with this probability, and scales
   * the others by 1/(1-p). The seed, the offset and a weight's position alone decide, so give
   * the backward pass the same values, and each other call another offset.
   */
  double dropout_p;
  uint64_t dropout_seed;
  uint64_t dropout_offset;
  /**
   * [B, 1 or Hkv or Hq, ceil(Sq/r), n]: rows i*r to i*r+r-1 see only the blocks that list i
   * names. Index x stands for the sequence's keys x*c to x*c+c-1, and -1 for none. The order is
   * free, and a block that is listed twice counts twice. An index past the cache is refused on
   * the host and hidden on CUDA. With q_offsets it is indexed as q is, and r is 1.
   */
  const custom_sdpa_tensor *key_indices;
  /**
   * r and c; 0 stands for 1.
   */
  int64_t index_block_rows;
  int64_t index_block_keys;
  /**
   * A promise that every sequence's first keys and values, this many, are sequence 0's, so
   * that they can be read once for the whole batch.
   */
  int64_t shared_prefix;
  /**
   * int64 [2]: the dropout's seed and offset, in place of dropout_seed and dropout_offset. The
   * device reads them, so each replay of a graph can have others.
   */
  const custom_sdpa_tensor *dropout_state;
} custom_sdpa_attention_args;

/**
 * An append to one cache, or to a K and a V cache at once. Zero it, and set struct_size.
 */
typedef struct custom_sdpa_append_args {
  /**
   * sizeof(custom_sdpa_append_args).
   */
  uint32_t struct_size;
  /**
   * Must be 0.
   */
  uint32_t flags;
  /**
   * [B,H,S,D]: the cache's type, or a float type to be quantised into int8, e4m3 or a block format.
   */
  const custom_sdpa_tensor *key;
  /**
   * [B,H,slots,D], or [pages,H,page size,D] with page_table.
   */
  const custom_sdpa_tensor *key_cache;
  /**
   * To quantise with given scales: f32, broadcast from the left against the cache's first three
   * dimensions.
   */
  const custom_sdpa_tensor *key_fixed_scales;
  /**
   * To quantise each token by its largest magnitude: f32, shaped as the cache's first three
   * dimensions. Receives the scales.
   */
  const custom_sdpa_tensor *key_token_scales;
  /**
   * The same four for a second cache, or all NULL, as for a latent cache. value_cache may be a
   * view of key_cache's first channels, which then receive value.
   */
  const custom_sdpa_tensor *value;
  const custom_sdpa_tensor *value_cache;
  const custom_sdpa_tensor *value_fixed_scales;
  const custom_sdpa_tensor *value_token_scales;
  /**
   * The position of token 0.
   */
  int64_t start_pos;
  /**
   * [B]: a start_pos for each sequence.
   */
  const custom_sdpa_tensor *start_positions;
  /**
   * [B,S]: a position for each token, or -1 to skip it. Of two tokens with one position, the
   * later stays.
   */
  const custom_sdpa_tensor *indices;
  /**
   * As in custom_sdpa_attention_args. A token whose page is -1 is skipped.
   */
  const custom_sdpa_tensor *q_offsets;
  const custom_sdpa_tensor *page_table;
} custom_sdpa_append_args;

/**
 * The gradients that a backward pass reads and writes. Zero it, and set struct_size, grad_out,
 * grad_q, grad_k and grad_v. Each has the shape of the tensor that it is named for, and strides
 * of its own. Every element of an output is overwritten.
 */
typedef struct custom_sdpa_gradient_args {
  /**
   * sizeof(custom_sdpa_gradient_args).
   */
  uint32_t struct_size;
  /**
   * Must be 0.
   */
  uint32_t flags;
  /**
   * Read; of out's type.
   */
  const custom_sdpa_tensor *grad_out;
  /**
   * Read; f32. NULL stands for zeros.
   */
  const custom_sdpa_tensor *grad_lse;
  /**
   * Written; of the types of q, k and v.
   */
  const custom_sdpa_tensor *grad_q;
  const custom_sdpa_tensor *grad_k;
  const custom_sdpa_tensor *grad_v;
  /**
   * Written if given; f32, with a contiguous last dimension. For an additive mask: the sum over
   * what the mask broadcasts along.
   */
  const custom_sdpa_tensor *grad_attn_mask;
  /**
   * Written if given; f32.
   */
  const custom_sdpa_tensor *grad_sinks;
  /**
   * Written if given; f32. Which keys a row keeps counts as constant.
   */
  const custom_sdpa_tensor *grad_key_scores;
} custom_sdpa_gradient_args;

/**
 * One share of a call's work.
 */
typedef void (*custom_sdpa_task)(void *task_data, size_t index);

/**
 * A host's thread pool: calls task(task_data, i) for each i below count, on any threads and in
 * any order, and returns when all those calls have. No task needs another to run, though one
 * may spin for up to 0.1 ms for a share of what follows the others.
 */
typedef void (*custom_sdpa_parallel_for)(void *pool,
                                         size_t count,
                                         custom_sdpa_task task,
                                         void *task_data);

/**
 * Zero it, set struct_size, and then what you need.
 */
typedef struct custom_sdpa_context_options {
  /**
   * sizeof(custom_sdpa_context_options).
   */
  uint32_t struct_size;
  /**
   * CUSTOM_SDPA_HOST or CUSTOM_SDPA_CUDA. The other device's fields must be zero.
   */
  int32_t device;
  /**
   * CPU: the most threads to use, the caller among them. 0: CUSTOM_SDPA_THREADS, or the cores
   * that the process has, within its cgroup's quota.
   */
  int32_t threads;
  /**
   * CUDA: the device's ordinal, or -1 for the calling thread's current device. That thread's
   * CUDA context is borrowed if it is for this device; otherwise the primary context is used.
   */
  int32_t cuda_device;
  /**
   * CUDA: the CUstream or cudaStream_t to queue work on.
   */
  void *stream;
  /**
   * CPU: runs work on the host's pool. The context then starts no threads.
   */
  custom_sdpa_parallel_for parallel_for;
  /**
   * CPU: parallel_for's first argument.
   */
  void *pool;
  /**
   * CPU: the highest path to use, in place of CUSTOM_SDPA_ISA.
   */
  const char *isa;
} custom_sdpa_context_options;

/**
 * What this build and this machine offer. Set struct_size before the call.
 */
typedef struct custom_sdpa_capabilities {
  /**
   * sizeof(custom_sdpa_capabilities).
   */
  uint32_t struct_size;
  /**
   * The context's threads; 0 on CUDA.
   */
  int32_t threads;
  /**
   * "major.minor.patch".
   */
  const char *version;
  /**
   * The context's CPU path, as CUSTOM_SDPA_ISA names it; "" on CUDA.
   */
  const char *isa;
  /**
   * CUSTOM_SDPA_BUILT_* bits.
   */
  uint32_t built_with;
  /**
   * 0 without a driver, and in a build without CUDA.
   */
  int32_t cuda_devices;
} custom_sdpa_capabilities;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Why this thread's last call failed, or "" if it did not. Never NULL; valid until this thread's
 * next call.
 */
const char *custom_sdpa_last_error(void);

/**
 * Attention over a KV cache, as ExecuTorch's custom_sdpa: f32, f16 or bf16.
 *
 * Each flag is false for [B,S,H,D] and true for [B,H,S,D]. is_seq_dim_2 is for q and out.
 * Row i sees
 *   with is_causal:  keys 0 to start_pos + i, inclusive
 *   with attn_mask:  every slot of the cache that the mask allows, wherever start_pos is
 *   with both:       what both allow
 *   with neither:    the first start_pos + Sq keys.
 * attn_mask may be NULL, and so may scale, for 1/sqrt(D). dropout_p is ignored.
 */
int32_t custom_sdpa_out(struct custom_sdpa_context *ctx,
                        const custom_sdpa_tensor *q,
                        const custom_sdpa_tensor *k,
                        const custom_sdpa_tensor *v,
                        int64_t start_pos,
                        const custom_sdpa_tensor *attn_mask,
                        double dropout_p,
                        bool is_causal,
                        const double *scale,
                        bool is_seq_dim_2,
                        bool is_k_seq_dim_2,
                        bool is_v_seq_dim_2,
                        const custom_sdpa_tensor *out);

/**
 * custom_sdpa_out by the standard, untiled algorithm: two cblas_sgemm calls with a softmax between
 * them. For f32 on the host, in a build with BLAS; at most 1 GiB of scores for one head.
 */
int32_t custom_sdpa_gemm_out(struct custom_sdpa_context *ctx,
                             const custom_sdpa_tensor *q,
                             const custom_sdpa_tensor *k,
                             const custom_sdpa_tensor *v,
                             int64_t start_pos,
                             const custom_sdpa_tensor *attn_mask,
                             double dropout_p,
                             bool is_causal,
                             const double *scale,
                             bool is_seq_dim_2,
                             bool is_k_seq_dim_2,
                             bool is_v_seq_dim_2,
                             const custom_sdpa_tensor *out);

/**
 * Writes key and value into their caches at start_pos, and then does custom_sdpa_out over the
 * caches, as ExecuTorch's sdpa_with_kv_cache. is_seq_dim_2 is for q, key, value and out; the other
 * two flags are for the caches. A refusal leaves both caches as they were.
 */
int32_t custom_sdpa_with_kv_cache_out(struct custom_sdpa_context *ctx,
                                      const custom_sdpa_tensor *q,
                                      const custom_sdpa_tensor *key,
                                      const custom_sdpa_tensor *value,
                                      const custom_sdpa_tensor *key_cache,
                                      const custom_sdpa_tensor *value_cache,
                                      int64_t start_pos,
                                      const custom_sdpa_tensor *attn_mask,
                                      double dropout_p,
                                      bool is_causal,
                                      const double *scale,
                                      bool is_seq_dim_2,
                                      bool is_k_seq_dim_2,
                                      bool is_v_seq_dim_2,
                                      const custom_sdpa_tensor *out);

/**
 * custom_sdpa_out on int8 q, k and v, as ExecuTorch's custom_quantized_sdpa. An element x stands
 * for (x - zero point) * scale. The zero points (int8, or NULL for 0) and the scales (f32) have
 * their tensor's shape and layout, with a last dimension of 1. out is f32, f16 or bf16.
 */
int32_t custom_sdpa_quantized_out(struct custom_sdpa_context *ctx,
                                  const custom_sdpa_tensor *q,
                                  const custom_sdpa_tensor *k,
                                  const custom_sdpa_tensor *v,
                                  int64_t start_pos,
                                  const custom_sdpa_tensor *attn_mask,
                                  double dropout_p,
                                  bool is_causal,
                                  const double *scale,
                                  const custom_sdpa_tensor *q_zero_points,
                                  const custom_sdpa_tensor *q_scales,
                                  const custom_sdpa_tensor *k_zero_points,
                                  const custom_sdpa_tensor *k_scales,
                                  const custom_sdpa_tensor *v_zero_points,
                                  const custom_sdpa_tensor *v_scales,
                                  bool is_seq_dim_2,
                                  bool is_k_seq_dim_2,
                                  bool is_v_seq_dim_2,
                                  const custom_sdpa_tensor *out);

/**
 * Copies value into cache from start_pos on, as ExecuTorch's update_cache. Both have one dtype.
 * Each flag is false for [B,S,H,D] and true for [B,H,S,D].
 */
int32_t custom_sdpa_update_cache(struct custom_sdpa_context *ctx,
                                 const custom_sdpa_tensor *value,
                                 const custom_sdpa_tensor *cache,
                                 int64_t start_pos,
                                 bool is_value_seq_dim_2,
                                 bool is_cache_seq_dim_2);

/**
 * custom_sdpa_update_cache with a slot for each token: indices is int64 or int32 [B,S]. Of two
 * tokens with one slot, the later stays.
 */
int32_t custom_sdpa_update_cache_with_indices(struct custom_sdpa_context *ctx,
                                              const custom_sdpa_tensor *value,
                                              const custom_sdpa_tensor *cache,
                                              const custom_sdpa_tensor *indices,
                                              bool is_value_seq_dim_2,
                                              bool is_cache_seq_dim_2);

/**
 * Computes attention. A row that sees no key gets zeros, and a log-sum-exp of -inf or its sink.
 */
int32_t custom_sdpa_attention(struct custom_sdpa_context *ctx,
                              const struct custom_sdpa_attention_args *args);

/**
 * Reports the bytes of workspace that this call needs in this context.
 */
int32_t custom_sdpa_workspace_size(struct custom_sdpa_context *ctx,
                                   const struct custom_sdpa_attention_args *args,
                                   size_t *bytes);

/**
 * Names the kernel that this call would run on, in a static string. It is for logs: names may
 * change between releases.
 */
int32_t custom_sdpa_kernel_name(struct custom_sdpa_context *ctx,
                                const struct custom_sdpa_attention_args *args,
                                const char **name);

/**
 * Writes new tokens into their caches.
 */
int32_t custom_sdpa_append(struct custom_sdpa_context *ctx,
                           const struct custom_sdpa_append_args *args);

/**
 * Merges 1 to 32 results over separate sets of keys into the result over all of them.
 * part_outs and part_lses are arrays of count descriptors, typed and shaped as out, [B,H,S,D],
 * and lse, f32 [B,H,S]. lse may be NULL. Give sinks to only one of the parts.
 */
int32_t custom_sdpa_merge(struct custom_sdpa_context *ctx,
                          const custom_sdpa_tensor *part_outs,
                          const custom_sdpa_tensor *part_lses,
                          size_t count,
                          const custom_sdpa_tensor *out,
                          const custom_sdpa_tensor *lse);

/**
 * The dynamic mask's scores, as f32 [B,H,S], of the tokens in v, [B,H,S,D]:
 * exp(a[h] * softplus(dt_weight[h] . x + dt_bias[h])), where x is a token's H*D values.
 * dt_weight is [H,H*D], a and dt_bias (which may be NULL) are [H]; each is f32 or v's type.
 * When decoding, pass the new tokens, and their slice of the score cache as out.
 */
int32_t custom_sdpa_key_scores(struct custom_sdpa_context *ctx,
                               const custom_sdpa_tensor *v,
                               const custom_sdpa_tensor *dt_weight,
                               const custom_sdpa_tensor *dt_bias,
                               const custom_sdpa_tensor *a,
                               const custom_sdpa_tensor *out);

/**
 * Computes attention's gradients. args are those of the forward call, which must have had an lse;
 * its out and lse hold what it wrote, and are only read. Pages, key lists, 8-bit tensors, block
 * formats, the 8-bit precisions and on CUDA head sizes above 256 are unsupported.
 */
int32_t custom_sdpa_attention_backward(struct custom_sdpa_context *ctx,
                                       const struct custom_sdpa_attention_args *args,
                                       const struct custom_sdpa_gradient_args *gradients);

/**
 * Reports the bytes of args->workspace that this backward pass needs in this context.
 */
int32_t custom_sdpa_backward_workspace_size(struct custom_sdpa_context *ctx,
                                            const struct custom_sdpa_attention_args *args,
                                            const struct custom_sdpa_gradient_args *gradients,
                                            size_t *bytes);

/**
 * Creates a context in *ctx, or sets *ctx to NULL. NULL options give a default CPU context.
 */
int32_t custom_sdpa_context_create(const struct custom_sdpa_context_options *options,
                                   struct custom_sdpa_context **ctx);

/**
 * Ends the context's threads and frees its scratch. Its GPU work must have finished, and graphs
 * that captured its calls must not be replayed. NULL is ignored.
 */
void custom_sdpa_context_destroy(struct custom_sdpa_context *ctx);

/**
 * Queues a CUDA context's later calls on this CUstream or cudaStream_t.
 */
int32_t custom_sdpa_context_set_stream(struct custom_sdpa_context *ctx, void *stream);

/**
 * Fills in *capabilities. Its strings are static. Counting CUDA devices starts the driver.
 */
int32_t custom_sdpa_get_capabilities(struct custom_sdpa_context *ctx,
                                     struct custom_sdpa_capabilities *capabilities);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUSTOM_SDPA_H */
