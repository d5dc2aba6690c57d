// The widest float vector of the processor that this is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(GENERIC_LANES)  // lets a test run the form for any width, on a processor without such vectors
constexpr int LANES = GENERIC_LANES;
#elif defined(__AVX512F__)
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

INLINE void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// Brings the memory into the processor's caches.
INLINE void touch(const void* at) { (void)*(const volatile char*)at; }

constexpr auto EACH_LANE = std::make_integer_sequence<int, LANES>();

// Lanes are numbered through `left` and on through `right`.
template <int... LANE>
INLINE Floats shuffle(Floats left, Floats right) {
#if defined(__clang__)
  return __builtin_shufflevector(left, right, LANE...);
#else
  return __builtin_shuffle(left, right, Integers{LANE...});
#endif
}

// Within each quad (four lanes), takes lanes from the two in turn, beginning with lane FIRST of the quad.
template <int FIRST, int... LANE>
INLINE Floats interleave(Floats left, Floats right, std::integer_sequence<int, LANE...>) {
  return shuffle<(LANE / 4 * 4 + FIRST + LANE % 4 / 2 + LANE % 2 * LANES)...>(left, right);
}

// One quad from each of rows[0], rows[4], rows[8] and so on.
INLINE Floats load_quads(const float* const* rows, int column) {
#if defined(__AVX512F__)
  __m512 quads = _mm512_castps128_ps512(_mm_loadu_ps(rows[0] + column));
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[4] + column), 1);
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[8] + column), 2);
  return _mm512_insertf32x4(quads, _mm_loadu_ps(rows[12] + column), 3);
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(rows[4] + column, rows[0] + column);
#else
  Floats quads;
  UNROLL for (int lane = 0; lane < LANES; lane += 4) std::memcpy((float*)&quads + lane, rows[lane] + column, 16);
  return quads;
#endif
}

// Four columns of LANES rows, each as a vector. Shuffles that stay within a quad are the cheap ones.
INLINE void load_columns(const float* const* rows, int first, Floats (&columns)[4]) {
  Floats quads[4], mixed[4];
  UNROLL for (int i = 0; i < 4; i++) quads[i] = load_quads(rows + i, first);
  UNROLL for (int i = 0; i < 2; i++) {
    mixed[2 * i] = interleave<0>(quads[i], quads[i + 2], EACH_LANE);
    mixed[2 * i + 1] = interleave<2>(quads[i], quads[i + 2], EACH_LANE);
  }
  UNROLL for (int i = 0; i < 2; i++) {
    columns[2 * i] = interleave<0>(mixed[i], mixed[i + 2], EACH_LANE);
    columns[2 * i + 1] = interleave<2>(mixed[i], mixed[i + 2], EACH_LANE);
  }
}

// Keeps GCC from loading the vector again for each use, which can cost a tile a third of its speed.
INLINE Floats in_register(Floats vector) {
#if defined(__AVX2__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Left to itself, GCC fuses some of these and not others, and so would round a row by the tile that it falls in.
INLINE Floats multiply_add(Floats left, Floats right, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(left, right, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(left, right, sum);
#else
  return left * right + sum;
#endif
}

INLINE Floats larger(Floats left, Floats right) { return left > right ? left : right; }

template <int SPAN, int... LANE>
INLINE float largest_lane(Floats vector, std::integer_sequence<int, LANE...> lanes) {
  if constexpr (SPAN == 0) return vector[0];
  else return largest_lane<SPAN / 2>(larger(vector, shuffle<(LANE ^ SPAN)...>(vector, vector)), lanes);
}

INLINE float largest_lane(Floats vector) { return largest_lane<LANES / 2>(vector, EACH_LANE); }

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats widen_each(const auto* from) {
  Floats vector;
  UNROLL for (int lane = 0; lane < LANES; lane++) vector[lane] = float(from[lane]);
  return vector;
}

INLINE Floats widen(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return widen_each(from);
#endif
}

INLINE Floats widen(const c10::Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  return widen_each(from);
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

// The approximation of GELU that is defined by tanh, as x / (1 + e to the -2u) where tanh would take u.
INLINE Floats gelu_by_tanh(Floats x) {
  const Floats twice = x * (1.5957691216f + 1.5957691216f * 0.044715f * x * x);
  const Floats decay = exponential(twice < 0.f ? twice : -twice);
  return (x < 0.f ? x * decay : x) / (1.f + decay);
}
