// Attention that reads keys and values in the pages where they lie.
//
// A vector's lanes are rows: pairs of a token and a head, all of which share one head of keys. So prompts and
// decoding take the same path, and the softmax needs no sum across lanes.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

constexpr int KEY_BLOCK = 64;
constexpr int WIDEST_HEAD = 1024;
constexpr int SUMS = 8;  // a head's width is a multiple of this

struct Heads {  // [outer, heads, width] or [pages, heads, page size, width]
  float* data;
  int64_t outer_stride, head_stride, row_stride, width;

  float* at(int64_t outer, int64_t head, int64_t row = 0) const {
    return data + outer * outer_stride + head * head_stride + row * row_stride;
  }
};

struct Rows {
  int chunk, key_head, first, count;  // `first` counts within the chunk, by token and then by head
};

struct PagedAttention {
  Heads queries, keys, values, outputs;
  const int32_t *query_starts, *lengths, *tables;
  int64_t table_width, page_size, group;  // `group` heads of queries share a head of keys
  bool causal;
  float scale, softcap;  // the rest is as in AttentionOptions, with 0 or null for none
  int window;
  const float *sinks, *bias;
  int distances;

  template <int VECTORS>
  void run(Rows rows) const {
    constexpr int TILE = LANES == 16 ? SUMS : SUMS / VECTORS;  // times VECTORS, the sums that fit in the registers
    const int start = query_starts[rows.chunk], size = query_starts[rows.chunk + 1] - start;
    const int length = lengths[rows.chunk];
    const int32_t* table = tables + rows.chunk * table_width;
    Floats query[WIDEST_HEAD][VECTORS], output[WIDEST_HEAD][VECTORS], scores[KEY_BLOCK][VECTORS];
    Floats highest[VECTORS], total[VECTORS];
    Integers positions[VECTORS];
    int tokens[VECTORS * LANES], heads[VECTORS * LANES];

    const float* query_rows[VECTORS * LANES];
    std::memset(output, 0, (values.width + LANES - 1) / LANES * LANES * sizeof output[0]);
    for (int lane = 0; lane < VECTORS * LANES; lane++) {
      const int row = rows.first + std::min(lane, rows.count - 1), v = lane / LANES, i = lane % LANES;
      tokens[lane] = start + row / group;
      heads[lane] = rows.key_head * group + row % group;
      positions[v][i] = causal ? length - size + row / group : length - 1;
      highest[v][i] = sinks ? sinks[heads[lane]] : -1e30f;
      total[v][i] = sinks ? 1 : 0;
      query_rows[lane] = queries.at(tokens[lane], heads[lane]);
    }
    for (int d = 0; d < queries.width; d += LANES) {
      for (int v = 0; v < VECTORS; v++) {
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = load_first(query_rows[v * LANES + i] + d, queries.width - d);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) query[d + i][v] = square[i];
      }
    }

    const int reach = window ? window : length, end = positions[VECTORS - 1][LANES - 1] + 1;
    for (int block = std::max(positions[0][0] - reach + 1, 0) / KEY_BLOCK * KEY_BLOCK; block < end; block += KEY_BLOCK) {
      const int count = std::min(KEY_BLOCK, end - block);
      const float *key[KEY_BLOCK], *value[KEY_BLOCK];
      for (int j = 0, page = block / page_size, row = block % page_size; j < KEY_BLOCK; j++) {
        key[j] = keys.at(table[page], rows.key_head, row);  // past the end, the last again: an unused row may hold NaN
        value[j] = values.at(table[page], rows.key_head, row);
        if (j + 1 < count && ++row == page_size) page++, row = 0;
      }

      for (int j = 0; j < count; j += TILE) {
        if constexpr (VECTORS == 1) {  // in decoding each key is read once, so it is not yet in the processor's caches
          for (int t = j; t < j + TILE; t++) {
            fetch(key[std::min(t + 2 * TILE, KEY_BLOCK - 1)], keys.width);
            fetch(value[t], values.width);
          }
        }
        Floats sums[TILE][VECTORS] = {};
        for (int d = 0; d < keys.width; d++) {
          UNROLL for (int t = 0; t < TILE; t++) {
            UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] += key[j + t][d] * query[d][v];
          }
        }
        UNROLL for (int t = 0; t < TILE; t++) {
          UNROLL for (int v = 0; v < VECTORS; v++) scores[j + t][v] = sums[t][v] * scale;
        }
      }

      for (int lane = 0; bias && lane < rows.count; lane++) {
        const int v = lane / LANES, i = lane % LANES;
        for (int j = 0; j < count; j++) {
          scores[j][v][i] += bias[heads[lane] * distances + std::clamp(positions[v][i] - block - j, 0, distances - 1)];
        }
      }

      // Most blocks lie wholly within the reach of every row, and need no mask.
      const bool sees_all = !softcap && positions[0][0] >= block + count - 1 && end - 1 - block < reach;
      for (int j = 0; !sees_all && j < count; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Integers distance = positions[v] - (block + j);
          const Floats score = softcap ? hyperbolic_tangent(scores[j][v] / softcap) * softcap : scores[j][v];
          scores[j][v] = ((distance >= 0) & (distance < reach)) ? score : splat(-INFINITY);
        }
      }

      Floats high[VECTORS], sum[VECTORS] = {};
      std::copy_n(highest, VECTORS, high);
      for (int j = 0; j < count; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) high[v] = scores[j][v] > high[v] ? scores[j][v] : high[v];
      }
      for (int j = 0; j < count; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sum[v] += scores[j][v] = exponential(scores[j][v] - high[v]);
      }
      Floats fade[VECTORS];  // what the earlier blocks are worth, now that the highest score may have risen
      UNROLL for (int v = 0; v < VECTORS; v++) {
        fade[v] = exponential(highest[v] - high[v]);
        total[v] = total[v] * fade[v] + sum[v];
        highest[v] = high[v];
      }

      for (int d = 0; d < values.width; d += TILE) {
        Floats sums[TILE][VECTORS] = {};
        for (int j = 0; j < count; j++) {
          UNROLL for (int t = 0; t < TILE; t++) {
            UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] += value[j][d + t] * scores[j][v];
          }
        }
        UNROLL for (int t = 0; t < TILE; t++) {
          UNROLL for (int v = 0; v < VECTORS; v++) output[d + t][v] = output[d + t][v] * fade[v] + sums[t][v];
        }
      }
    }

    for (int v = 0; v < VECTORS; v++) {
      for (int d = 0; d < values.width; d += LANES) {
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = output[d + i][v] / total[v];
        transpose(square);
        for (int i = 0, lane = v * LANES; i < LANES && lane < rows.count; i++, lane++) {
          store_first(outputs.at(tokens[lane], heads[lane]) + d, square[i], values.width - d);
        }
      }
    }
  }

  // Copies the step's new keys or values into their sequences' pages.
  void store(const Heads& fresh, const Heads& pages, int chunks, int heads) const {
    for (int chunk = 0; chunk < chunks; chunk++) {
      for (int token = query_starts[chunk]; token < query_starts[chunk + 1]; token++) {
        const int position = lengths[chunk] - (query_starts[chunk + 1] - token);
        const int page = tables[chunk * table_width + position / page_size];
        for (int head = 0; head < heads; head++) {
          std::copy_n(fresh.at(token, head), fresh.width, pages.at(page, head, position % page_size));
        }
      }
    }
  }

 private:
  static INLINE void fetch(const float* row, int width) {
    for (int d = 0; d < width; d += 16) __builtin_prefetch(row + d);
  }
};
