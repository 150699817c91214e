/* Preloaded into the benchmark, it spoils one element of an f32 output, or of dK. */
#include <custom_sdpa.h>
#include <dlfcn.h>

typedef const custom_sdpa_tensor* tensor;

int32_t custom_sdpa_out(custom_sdpa_context* ctx, tensor q, tensor k, tensor v, int64_t start_pos,
                        tensor attn_mask, double dropout_p, bool is_causal, const double* scale,
                        bool is_seq_dim_2, bool is_k_seq_dim_2, bool is_v_seq_dim_2, tensor out) {
  __typeof__(&custom_sdpa_out) real =
      (__typeof__(&custom_sdpa_out))dlsym(RTLD_NEXT, "custom_sdpa_out");
  const int32_t status = real(ctx, q, k, v, start_pos, attn_mask, dropout_p, is_causal, scale,
                              is_seq_dim_2, is_k_seq_dim_2, is_v_seq_dim_2, out);
  ((float*)out->data)[3] += 0.001F;
  return status;
}

int32_t custom_sdpa_attention_backward(custom_sdpa_context* ctx,
                                       const custom_sdpa_attention_args* args,
                                       const custom_sdpa_gradient_args* gradients) {
  __typeof__(&custom_sdpa_attention_backward) real =
      (__typeof__(&custom_sdpa_attention_backward))dlsym(RTLD_NEXT,
                                                         "custom_sdpa_attention_backward");
  const int32_t status = real(ctx, args, gradients);
  ((float*)gradients->grad_k->data)[3] += 0.01F;
  return status;
}
