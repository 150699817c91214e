// The asynchronous warpgroup matrix product: sums[64 x N] += A[64 x step] * B[step x N].
// Warp w of the group holds rows 16w to 16w + 15 as a fragment.
#pragma once

#include "prepass/bytes.cuh"
#include "tile.cuh"

namespace sdpa::hopper {

// Must precede a batch of products whose registers other instructions have touched.
SDPA_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

SDPA_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Stops the compiler from moving uses of `registers` across this point.
template <int kCount>
SDPA_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
SDPA_INLINE void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Waits until `sums` are complete, which is when at most `kLater` batches are still running.
template <int kLater, class Sums>
SDPA_INLINE void await_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(sums);
}

// A comes from shared memory or from four registers. A row of B's tile is a column of B, or with
// `issue_transposed` a row. Without `add`, the product replaces the sums.
template <class Element, int kColumns>
struct Product;

// Inline assembly has no arrays, so each width spells out its registers.
#define SDPA_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SDPA_16(c, i) SDPA_4(c, i), SDPA_4(c, i + 4), SDPA_4(c, i + 8), SDPA_4(c, i + 12)
#define SDPA_NAMES_32                                                                              \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
  "%26,%27,%28,%29,%30,%31"
#define SDPA_NAMES_48 \
  SDPA_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SDPA_NAMES_64 \
  SDPA_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SDPA_NAMES_128                                                                         \
  SDPA_NAMES_64                                                                                \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%" \
  "86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106," \
  "%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124," \
  "%125,%126,%127"
#define SDPA_SUMS_32(c) SDPA_16(c, 0), SDPA_16(c, 16)
#define SDPA_SUMS_48(c) SDPA_SUMS_32(c), SDPA_16(c, 32)
#define SDPA_SUMS_64(c) SDPA_SUMS_48(c), SDPA_16(c, 48)
#define SDPA_SUMS_128(c) \
  SDPA_SUMS_64(c), SDPA_16(c, 64), SDPA_16(c, 80), SDPA_16(c, 96), SDPA_16(c, 112)

#define SDPA_WGMMA(shape, count, add, operands) \
  "{\n.reg .pred add;\nsetp.ne.b32 add, %" #add \
  ", 0;\n"                                      \
  "wgmma.mma_async.sync.aligned.m64n" shape " {" SDPA_NAMES_##count "}, " operands ";\n}"

// `c` is the sums' constraint, and `i0` to `i5` number the operands that for_each_kv_tile the sums.
#define SDPA_FROM_SHARED(shape, tail, c, count, i0, i1, i2, ...)                              \
  static SDPA_INLINE void issue(float (&sums)[count], Descriptor a, Descriptor b, bool add) { \
    asm volatile(SDPA_WGMMA(shape, count, i2, "%" #i0 ", %" #i1 ", add" tail)                 \
                 : SDPA_SUMS_##count(c)                                                       \
                 : "l"(a.bits()), "l"(b.bits()), "r"(int{add}));                              \
  }

#define SDPA_FROM_REGISTERS(name, shape, tail, c, count, i0, i1, i2, i3, i4, i5)                  \
  static SDPA_INLINE void name(float (&sums)[count], const uint32_t* a, Descriptor b, bool add) { \
    asm volatile(                                                                                 \
        SDPA_WGMMA(shape, count, i5, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", add" tail) \
        : SDPA_SUMS_##count(c)                                                                    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{add}));              \
  }

#define SDPA_PRODUCT_16(T, n, ...)                                                                 \
  template <>                                                                                      \
  struct Product<T, n> {                                                                           \
    SDPA_FROM_SHARED(#n "k16.f32." #T "." #T, ", 1, 1, 0, 0", "+f", __VA_ARGS__)                   \
    SDPA_FROM_REGISTERS(issue, #n "k16.f32." #T "." #T, ", 1, 1, 0", "+f", __VA_ARGS__)            \
    SDPA_FROM_REGISTERS(issue_transposed, #n "k16.f32." #T "." #T, ", 1, 1, 1", "+f", __VA_ARGS__) \
  };

#define SDPA_PRODUCTS_16(...) SDPA_PRODUCT_16(f16, __VA_ARGS__) SDPA_PRODUCT_16(bf16, __VA_ARGS__)

// Specialises `Name` for operands in shared memory. `transposes` has a flag for A and one for B.
#define SDPA_SHARED_PRODUCT(Name, transposes, T, n, ...)                                        \
  template <>                                                                                   \
  struct Name<T, n> {                                                                           \
    SDPA_FROM_SHARED(#n "k16.f32." #T "." #T, ", 1, 1, " transposes, "+f", __VA_ARGS__, unused) \
  };

#define SDPA_SHARED_PRODUCTS(Name, transposes, ...)       \
  SDPA_SHARED_PRODUCT(Name, transposes, f16, __VA_ARGS__) \
  SDPA_SHARED_PRODUCT(Name, transposes, bf16, __VA_ARGS__)

// int8 sums are int32 values in the bits of the floats.
#define SDPA_AS_INTEGER(sum) "+r"(reinterpret_cast<int32_t&>(sum))

#define SDPA_PRODUCT_8(T, shape, tail, c)                                  \
  template <>                                                              \
  struct Product<T, 128> {                                                 \
    SDPA_FROM_SHARED(shape, tail, c, 64, 64, 65, 66)                       \
    SDPA_FROM_REGISTERS(issue, shape, tail, c, 64, 64, 65, 66, 67, 68, 69) \
  };

SDPA_PRODUCTS_16(64, 32, 32, 33, 34, 35, 36, 37)
SDPA_PRODUCTS_16(96, 48, 48, 49, 50, 51, 52, 53)
SDPA_PRODUCTS_16(128, 64, 64, 65, 66, 67, 68, 69)
SDPA_PRODUCTS_16(256, 128, 128, 129, 130, 131, 132, 133)
SDPA_PRODUCT_8(int8_t, "128k32.s32.s8.s8", "", SDPA_AS_INTEGER)
SDPA_PRODUCT_8(Fp8, "128k32.f32.e4m3.e4m3", ", 1, 1", "+f")

}  // namespace sdpa::hopper
