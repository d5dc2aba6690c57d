// The widest float vector of the processor that this is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

template <typename Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// These two touch at most `count` floats of memory.
INLINE Floats load_first(const float* from, int count) {
  if (count >= LANES) return load(from);
  Floats vector = {};
  std::memcpy(&vector, from, count * sizeof(float));
  return vector;
}

INLINE void store_first(float* to, Floats vector, int count) {
  count >= LANES ? std::memcpy(to, &vector, sizeof vector) : std::memcpy(to, &vector, count * sizeof(float));
}

// Takes lanes from the two in turn, beginning with lane FIRST of each.
template <int FIRST, int... LANE>
INLINE Floats interleave(Floats left, Floats right, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(left, right, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(left, right, Integers{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Interleaving the upper rows with the lower ones, log2(LANES) times over, transposes a square.
INLINE void transpose(Floats (&rows)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats mixed[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], lanes);
      mixed[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2], lanes);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats widen(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

INLINE Floats widen(const c10::Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

INLINE Floats widen(const c10::BFloat16* from) {
  typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
  return (Floats)(__builtin_convertvector(load<Shorts>(from), Integers) << 16);
}

INLINE Floats widen(const float* from) { return load(from); }

// e to the x, for x <= 0, to about 1e-7 of its value. What would be denormal is 0, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
  const float rounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  Floats shifted = x * 1.44269504f + rounder;
  Floats twos = shifted - rounder;
  Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
  Floats series = splat(1.f / 5040);
  UNROLL for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + coefficient;
  }
  Floats power = (Floats)(((Integers)shifted + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

// x times the normal distribution's CDF. The tail is formula 7.1.26 of Abramowitz and Stegun, right to 1e-7.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.3275911f * 0.70710678f * (x < 0.f ? -x : x));
  Floats series = splat(1.061405429f);
  UNROLL for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = series * t + coefficient;
  }
  const Floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

INLINE Floats hyperbolic_tangent(Floats x) {
  Floats decay = exponential(x < 0.f ? 2.f * x : -2.f * x);
  Floats size = (1.f - decay) / (1.f + decay);
  return x < 0.f ? -size : size;
}
