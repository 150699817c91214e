/* Rust's standard library imports ProcessPrng from bcryptprimitives.dll, which Wine 8.0 lacks. */
#include <windows.h>

/* Known as RtlGenRandom. */
BOOLEAN WINAPI SystemFunction036(PVOID buffer, ULONG bytes);

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T bytes) {
  return SystemFunction036(buffer, (ULONG)bytes);
}
