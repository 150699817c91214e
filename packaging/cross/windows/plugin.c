/* A DLL that destroys its context as it is unloaded, under the loader's lock, as a C++ static does.
 */
#include <custom_sdpa.h>
#include <windows.h>

enum { HEADS = 8, TOKENS = 96, HEAD_SIZE = 16, ELEMENTS = HEADS * TOKENS * HEAD_SIZE };

static custom_sdpa_context* own_context;

static custom_sdpa_tensor heads(float* data) {
  const custom_sdpa_tensor tensor = {data,
                                     CUSTOM_SDPA_F32,
                                     CUSTOM_SDPA_HOST,
                                     4,
                                     {1, HEADS, TOKENS, HEAD_SIZE},
                                     {0, TOKENS * HEAD_SIZE, HEAD_SIZE, 1}};
  return tensor;
}

/* With K = 0 and V[j] = j, a causal row's output is half its position. */
static bool attends_rightly(custom_sdpa_context* context) {
  static float zeros[ELEMENTS], values[ELEMENTS], result[ELEMENTS];
  for (int i = 0; i < ELEMENTS; ++i) {
    values[i] = (float)(i / HEAD_SIZE % TOKENS);
    result[i] = -1;
  }
  const custom_sdpa_tensor qk = heads(zeros), v = heads(values), out = heads(result);
  const custom_sdpa_attention_args args = {.struct_size = sizeof args,
                                           .flags = CUSTOM_SDPA_CAUSAL,
                                           .q = &qk,
                                           .k = &qk,
                                           .v = &v,
                                           .out = &out};
  bool right = custom_sdpa_attention(context, &args) == CUSTOM_SDPA_OK;
  for (int i = 0; i < ELEMENTS; ++i) {
    const float error = 2 * result[i] - values[i];
    right = right && error > -1e-3F && error < 1e-3F;
  }
  return right;
}

/* On the process-wide context, and on one of four threads. */
__declspec(dllexport) int attend(void) {
  const custom_sdpa_context_options options = {.struct_size = sizeof options, .threads = 4};
  if (own_context == NULL && custom_sdpa_context_create(&options, &own_context) != CUSTOM_SDPA_OK)
    return 0;
  return attends_rightly(NULL) && attends_rightly(own_context);
}

__declspec(dllexport) int default_threads(void) {
  custom_sdpa_capabilities capabilities = {.struct_size = sizeof capabilities};
  return custom_sdpa_get_capabilities(NULL, &capabilities) == CUSTOM_SDPA_OK ? capabilities.threads
                                                                             : -1;
}

BOOL WINAPI DllMain(HINSTANCE module, DWORD reason, LPVOID reserved) {
  if (reason == DLL_PROCESS_DETACH) custom_sdpa_context_destroy(own_context);
  return TRUE;
}
