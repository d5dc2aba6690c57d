// inputs [rows, depth] times packed weights [panels, depth, PANEL], in float32 whatever the weights are stored in.
//
// Every output is summed in the order of depth, so a row's result does not depend on the rows beside it.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vectors.h"

constexpr int PANEL = 2 * LANES;  // output features
constexpr int TILE_ROWS = LANES == 16 ? 8 : 6;  // their sums must fit in the registers
constexpr int64_t BLOCK_BYTES = 256 << 10;  // of inputs, which stay in the second-level cache while the weights pass
// With this many, each thread takes rows and not features: the rows that torch's operators give it before and after.
constexpr int64_t ROWS_FOR_A_THREAD = 192;

template <typename Stored, bool GELU = false>  // with GELU, it is applied to the outputs before they are stored
struct Product {
  const float* inputs;
  const Stored* weights;
  const float* scales;  // this and the next: [features], or null
  const float* bias;
  float* outputs;
  int64_t rows, depth, features;
  // If not null: for each row of the product, the row of `inputs` that it reads and the row of `outputs` that it fills.
  const int32_t *input_rows = nullptr, *output_rows = nullptr;

  Product share_of_rows(int part, int parts) const {
    const int64_t first = rows * part / parts, count = rows * (part + 1) / parts - first;
    return {inputs + first * depth, weights, scales, bias, outputs + first * features, count, depth, features};
  }

  bool fits_in_a_block() const { return rows * depth * 4 <= BLOCK_BYTES; }

  // The panels come in pairs, and each thread has a range of them.
  void run(int64_t first_pair, int64_t last_pair) const {
    if (rows == 1) return wide_tiles<1, 4>(2 * first_pair, 2 * last_pair);
    if (rows == 2) return wide_tiles<2, LANES == 16 ? 4 : 2>(2 * first_pair, 2 * last_pair);
    const int64_t most = std::max<int64_t>(BLOCK_BYTES / (4 * depth * TILE_ROWS), 6) * TILE_ROWS;
    const int64_t blocks = (rows + most - 1) / most;
    for (int64_t block = 0; block < blocks; block++) {
      const int64_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
      const int64_t tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
      for (int64_t panel = 2 * first_pair; panel < 2 * last_pair; panel++) {
        // Each tile fetches its share of the next panel, so that memory and arithmetic overlap.
        const int64_t stride = (STEP + tiles - 1) / tiles;
        const char* next = (const char*)(weights + (panel + 1) * depth * PANEL);
        for (int64_t index = 0; index < tiles; index++) {
          const int64_t row = count * index / tiles, height = count * (index + 1) / tiles - row;
          any_tile<TILE_ROWS>(height, first + row, panel, next + index * STEP * depth / tiles, stride);
        }
      }
    }
  }

 private:
  static constexpr int64_t STEP = PANEL * sizeof(Stored);  // bytes of a panel for each unit of depth

  static INLINE void prefetch(const char* from) {
    UNROLL for (int line = 0; line < STEP; line += 64) __builtin_prefetch(from + line, 0, 2);
  }

  static INLINE void unpack(const Stored* from, Floats& left, Floats& right) {
    if constexpr (std::is_same_v<Stored, c10::BFloat16>) {  // the two halves of the panel are interleaved
      Integers pairs = load<Integers>(from);
      left = (Floats)(pairs << 16);
      right = (Floats)(pairs & ~0xffff);
    } else {
      left = in_register(widen(from));
      right = in_register(widen(from + LANES));
    }
  }

  // A row or two have too few sums to keep the multipliers busy, so several panels go together.
  template <int ROWS, int PANELS>
  void wide_tiles(int64_t panel, int64_t last) const {
    for (; panel + PANELS <= last; panel += PANELS) tile<ROWS, PANELS>(0, panel, nullptr, 0);
    if constexpr (PANELS > 2) wide_tiles<ROWS, 2>(panel, last);
  }

  template <int ROWS>
  void any_tile(int height, int64_t row, int64_t panel, const char* ahead, int64_t stride) const {
    if (height == ROWS) return tile<ROWS, 1>(row, panel, ahead, stride);
    if constexpr (ROWS > 1) any_tile<ROWS - 1>(height, row, panel, ahead, stride);
  }

  // A tile of one panel fetches `stride` bytes from `ahead` on for each unit of depth. A wider one fetches its own.
  template <int ROWS, int PANELS>
  __attribute__((noinline)) void tile(int64_t row, int64_t panel, const char* ahead, int64_t stride) const {
    Floats sums[ROWS][2 * PANELS] = {};
    const int64_t length = depth;
    const float* input[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) input[r] = inputs + (input_rows ? input_rows[row + r] : row + r) * length;
    const Stored* weight = weights + panel * length * PANEL;
    auto add = [&](int64_t k) __attribute__((always_inline)) {
      UNROLL for (int p = 0; p < PANELS; p++) {
        const Stored* from = weight + (p * length + k) * PANEL;
        if constexpr (PANELS > 1) prefetch((const char*)from + 512);
        Floats left, right;
        unpack(from, left, right);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const float value = input[r][k];
          sums[r][2 * p] += value * left;
          sums[r][2 * p + 1] += value * right;
        }
      }
    };
    int64_t k = 0;
    if (PANELS == 1 && rows <= ROWS && ROWS <= 4) {  // bound by memory, which is faster when read at two places
      for (; k + 2 <= length; k += 2, ahead += STEP) {
        prefetch(ahead);
        add(k);
        prefetch(ahead + length / 2 * STEP);
        add(k + 1);
      }
    }
#pragma GCC unroll 2
    for (; k < length; k++, ahead += stride) {
      if constexpr (PANELS == 1) prefetch(ahead);
      add(k);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < 2 * PANELS; v++) store(row + r, panel * PANEL + v * LANES, sums[r][v]);
    }
  }

  INLINE void store(int64_t row, int64_t feature, Floats sum) const {
    float* output = outputs + (output_rows ? output_rows[row] : row) * features;
    if (feature + LANES > features) return store_some(output, feature, sum);
    if (scales) sum *= load(scales + feature);
    if (bias) sum += load(bias + feature);
    if (GELU) sum = gelu(sum);
    std::memcpy(output + feature, &sum, sizeof sum);
  }

  __attribute__((noinline)) void store_some(float* output, int64_t first, Floats sum) const {
    for (int64_t feature = first; feature < features; feature++) {
      output[feature] = sum[feature - first] * (scales ? scales[feature] : 1) + (bias ? bias[feature] : 0);
      if (GELU) output[feature] = gelu(splat(output[feature]))[0];
    }
  }
};
