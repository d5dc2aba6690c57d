// Attention that reads keys and values in the pages where they lie, a block at a time (as FlashAttention does).
//
// A row is a pair of a token and a head of queries. A vector's lanes are keys while the scores are computed, and
// features while the values are summed, so a single row fills them as well as a prompt does. Every sum runs in an order
// that the keys' positions fix, so a token's result does not depend on the chunk that it comes in.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

constexpr int KEY_BLOCK = 64;
constexpr int WIDEST_HEAD = 1024;
constexpr int HEAD_MULTIPLE = 8;  // of a head's width
constexpr int TASK_ROWS = 96;  // the most that share one copy of each block
constexpr int FEW_ROWS = 24;  // for no more than these, the time goes to moving keys and not to arithmetic
constexpr int TASK_FLOATS = FEW_ROWS * WIDEST_HEAD;  // room for a task's queries, and as much for its outputs

struct Heads {  // [outer, heads, width] or [pages, heads, page size, width]
  float* data;
  int64_t outer_stride, head_stride, row_stride, width;

  float* at(int64_t outer, int64_t head, int64_t row = 0) const {
    return data + outer * outer_stride + head * head_stride + row * row_stride;
  }
};

struct Rows {
  int chunk, key_head, first, count;  // `first` counts within the chunk, by token and then by head
  int shared = 0;  // if the rows run on into later chunks: how many keys all of those have in the same pages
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

  int size_of(int chunk) const { return query_starts[chunk + 1] - query_starts[chunk]; }

  // Divides the rows into tasks. Larger ones move the keys less often, but there should be two for each thread.
  std::vector<Rows> tasks(int chunks, int key_heads, int threads) const {
    const int room = std::min<int>(TASK_ROWS, TASK_FLOATS / (std::max(keys.width, values.width) + LANES));
    const int fair = std::min<int>(room, query_starts[chunks] * group * key_heads / (2 * threads));
    const int most = std::max(fair, FEW_ROWS);
    std::vector<Rows> of_a_head, all;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const int rows = size_of(chunk) * group;
      if (!of_a_head.empty() && of_a_head.back().count + rows <= fair && join(of_a_head.back(), chunk)) continue;
      for (int parts = (rows + most - 1) / most, part = parts; part--;) {  // the last tokens, which see most, go first
        const int first = int64_t(rows) * part / parts;
        of_a_head.push_back({chunk, 0, first, int(int64_t(rows) * (part + 1) / parts - first)});
      }
    }
    for (int head = 0; head < key_heads; head++) {  // sequences that share a prefix then find its keys in the cache
      for (Rows rows : of_a_head) all.emplace_back(rows).key_head = head;
    }
    return all;
  }

  // Adds the chunk to the rows just before it, if their sequences share a prefix. One task then reads that for all.
  bool join(Rows& rows, int chunk) const {
    if (window || !causal || rows.count != (query_starts[chunk] - query_starts[rows.chunk]) * group) return false;
    const int known = rows.shared ? rows.shared : lengths[rows.chunk] - size_of(rows.chunk);
    const int pages = std::min(known + page_size - 1, int64_t(lengths[chunk] - size_of(chunk))) / page_size;
    const int32_t *theirs = tables + rows.chunk * table_width, *own = tables + chunk * table_width;
    const int same = std::min<int>(known, (std::mismatch(own, own + pages, theirs).first - own) * page_size);
    if (same < KEY_BLOCK || same < rows.shared / 2) return false;
    rows.count += size_of(chunk) * group;
    rows.shared = same / KEY_BLOCK * KEY_BLOCK;
    return true;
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
};

// Computes some rows that share a head of keys. It is large, and is meant to live on a thread's stack.
class AttentionTask {
 public:
  AttentionTask(const PagedAttention& layer, Rows given)
      : layer(layer), key_head(given.key_head), rows(given.count), shared(given.shared), key_width(layer.keys.width),
        value_width((layer.values.width + LANES - 1) / LANES * LANES) {
    int chunk = given.chunk, token = layer.query_starts[chunk] + given.first / layer.group;
    for (int r = 0, head = given.first % layer.group; r < rows; r++) {
      while (token >= layer.query_starts[chunk + 1]) chunk++;
      chunks[r] = chunk;
      tokens[r] = token;
      heads[r] = key_head * layer.group + head;
      ends[r] = layer.lengths[chunk] - (layer.causal ? layer.query_starts[chunk + 1] - 1 - token : 0);
      highest[r] = layer.sinks ? layer.sinks[heads[r]] : -1e30f;
      totals[r] = Floats{layer.sinks ? 1.f : 0.f};
      std::copy_n(layer.queries.at(token, heads[r]), key_width, queries + r * key_width);
      if (++head == layer.group) token++, head = 0;
    }
    std::fill_n(outputs, rows * value_width, 0.f);
  }

  void run() {
    first_row = 0, end_row = rows;
    attend(0, shared);
    for (; first_row < rows; first_row = end_row) {
      end_row = std::upper_bound(chunks, chunks + rows, chunks[first_row]) - chunks;
      const int start = layer.window ? std::max(ends[first_row] - layer.window, 0) / KEY_BLOCK * KEY_BLOCK : shared;
      attend(start, ends[end_row - 1]);
    }
    for (int r = 0; r < rows; r++) {
      float total = 0, *output = outputs + r * value_width;
      UNROLL for (int lane = 0; lane < LANES; lane++) total += totals[r][lane];
      for (int d = 0; d < value_width; d += LANES) store(output + d, load(output + d) / total);
      std::copy_n(output, layer.values.width, layer.outputs.at(tokens[r], heads[r]));
    }
  }

 private:
  // A tile's sums, a number for each of its rows, and one more vector fill the 16 or 32 registers.
  static constexpr int TILE_ROWS = LANES == 16 ? 6 : 3, TILE_VECTORS = 4;
  static constexpr int LINE = 16;  // floats in a line of the processor's cache
  enum Operand { KEYS, VALUES };  // of a product: queries times keys, or weights times values

  const PagedAttention& layer;
  const int key_head, rows, shared, key_width, value_width;  // the last is rounded up to whole vectors
  int first_row, end_row, block;  // the rows at work, and the position of the block's first key
  const float *keys[KEY_BLOCK], *values[KEY_BLOCK];  // where the block lies in the pages
  int chunks[TASK_ROWS], tokens[TASK_ROWS], heads[TASK_ROWS];
  int ends[TASK_ROWS];  // a row sees no key from its end on
  float highest[TASK_ROWS];  // score so far
  float fades[TASK_ROWS + LANES] = {};  // what the earlier blocks are worth, now that the highest score may have risen
  Floats totals[TASK_ROWS];  // of the weights so far, spread over the lanes
  alignas(64) float scores[TASK_ROWS * KEY_BLOCK];
  alignas(64) float matrix[KEY_BLOCK * WIDEST_HEAD];  // the block's keys as [width, keys], then its values
  alignas(64) float queries[TASK_FLOATS], outputs[TASK_FLOATS];

  // Adds these keys to the results of the rows at work.
  void attend(int start, int end) {
    for (block = start; block < end; block += KEY_BLOCK) {
      locate(layer.keys, keys);
      locate(layer.values, values);
      fetch();
      transpose_keys();
      for_each_tile([&](int row, int height, int seen) { multiply<KEYS>(row, height, seen, key_width); });
      softmax();
      if (end_row - first_row > FEW_ROWS || value_width != layer.values.width) copy_values();
      for_each_tile([&](int row, int height, int seen) { multiply<VALUES>(row, height, value_width, seen); });
    }
  }

  int keys_seen(int row) const { return std::min(ends[row] - block, KEY_BLOCK); }

  // Calls `use` with each tile's first row, its number of rows, and how many of the block's keys it needs.
  INLINE void for_each_tile(auto use) {
    for (int row = first_row; row < end_row; row += TILE_ROWS) {
      const int height = std::min(TILE_ROWS, end_row - row), seen = keys_seen(row + height - 1);
      if (seen > 0) use(row, height, seen);
    }
  }

  // Past the end of the sequence it repeats the last key, since an unused row of a page may hold NaN.
  void locate(const Heads& pages, const float** found) const {
    const int count = keys_seen(end_row - 1), page_size = layer.page_size;
    const int32_t* table = layer.tables + chunks[first_row] * layer.table_width;
    const int64_t stride = pages.row_stride;
    for (int j = 0, page = block / page_size, row = block % page_size; j < count; page++, row = 0) {
      const float* at = pages.at(table[page], key_head, row);
      for (const int stop = std::min(j + page_size - row, count); j < stop; j++, at += stride) found[j] = at;
    }
    std::fill(found + count, found + KEY_BLOCK, found[count - 1]);
  }

  // In decoding the block comes from memory, which is nearly twice as fast when read at several places at once.
  // These are real loads, since a processor drops prefetches that come faster than it can serve them.
  void fetch() const {
    constexpr int PART = KEY_BLOCK / 4;
    const int widths[] = {key_width, int(layer.values.width)};
    for (int j = 0; j < PART; j++) {
      for (int d = 0; d < std::max(widths[0], widths[1]); d += LINE) {
        UNROLL for (int key = j; key < j + KEY_BLOCK; key += PART) {
          if (d < widths[0]) touch(keys[key] + d);
          if (d < widths[1]) touch(values[key] + d);
        }
      }
    }
  }

  void transpose_keys() {
    const int count = keys_seen(end_row - 1), width = key_width;
    for (int j = 0; j < count; j += LANES) {
      const float* own[LANES];
      std::copy_n(keys + j, LANES, own);
      for (int d = 0; d < width; d += 4) {
        Floats columns[4];
        load_columns(own, d, columns);
        UNROLL for (int i = 0; i < 4; i++) store(matrix + (d + i) * KEY_BLOCK + j, columns[i]);
      }
    }
  }

  // Side by side they stay in the first-level cache, and each can be padded to whole vectors.
  void copy_values() {
    const int count = keys_seen(end_row - 1), width = layer.values.width, stride = value_width;
    for (int j = 0; j < count; j++) {
      float* to = matrix + j * stride;
      const float* from = std::exchange(values[j], to);
      int d = 0;
      for (; d + LANES <= width; d += LANES) store(to + d, load(from + d));
      if (d < width) {
        store(to + d, Floats{});
        std::memcpy(to + d, from + d, HEAD_MULTIPLE * sizeof(float));
      }
    }
  }

  // Turns the block's scores into weights, relative to each row's highest score so far.
  void softmax() {
    for_each_tile([&](int row, int height, int seen) {
      for (int r = row; r < row + height; r++) {
        float* own = scores + r * KEY_BLOCK;
        adjust(r, own, seen);
        Floats high = splat(highest[r]);
        for (int j = 0; j < seen; j += LANES) high = larger(load(own + j), high);
        const float now = largest_lane(high);
        fades[r] = highest[r] - now;
        highest[r] = now;
      }
    });
    for (int r = first_row; r < end_row; r += LANES) store(fades + r, exponential(load(fades + r)));
    for_each_tile([&](int row, int height, int seen) {
      for (int r = row; r < row + height; r++) {
        float* own = scores + r * KEY_BLOCK;
        const float high = highest[r];
        Floats sum = {};
        for (int j = 0; j < seen; j += LANES) {
          const Floats weights = exponential(load(own + j) - high);
          store(own + j, weights);
          sum += weights;
        }
        totals[r] = totals[r] * fades[r] + sum;
      }
    });
  }

  // Applies the bias, the soft cap and the mask to the first `count` scores of a row. Most blocks need none of them.
  INLINE void adjust(int row, float* own, int count) const {
    if (layer.bias) {
      const float* bias = layer.bias + heads[row] * layer.distances;
      const int first = ends[row] - 1 - block, last = layer.distances - 1;
      for (int j = 0; j < count; j++) own[j] += bias[std::clamp(first - j, 0, last)];
    }
    for (int j = 0; layer.softcap && j < count; j += LANES) {
      store(own + j, hyperbolic_tangent(load(own + j) / layer.softcap) * layer.softcap);
    }
    const int end = ends[row] - block, start = layer.window ? end - layer.window : 0;
    if (start <= 0 && end >= KEY_BLOCK) return;
    Integers key;
    UNROLL for (int lane = 0; lane < LANES; lane++) key[lane] = lane;
    for (int j = 0; j < count; j += LANES, key += LANES) {
      store(own + j, ((key >= start) & (key < end)) ? load(own + j) : splat(-INFINITY));
    }
  }

  // Covers `height` rows and `width` columns of the product with tiles.
  template <Operand OPERAND, int ROWS = TILE_ROWS>
  INLINE void multiply(int row, int height, int width, int depth) {
    if constexpr (ROWS > 1) {
      if (height < ROWS) return multiply<OPERAND, ROWS - 1>(row, height, width, depth);
    }
    int column = 0;
    for (; width - column > (TILE_VECTORS - 1) * LANES; column += TILE_VECTORS * LANES) {
      tile<OPERAND, ROWS, TILE_VECTORS>(row, column, depth);
    }
    for (; width - column > LANES; column += 2 * LANES) tile<OPERAND, ROWS, 2>(row, column, depth);
    if (column < width) tile<OPERAND, ROWS, 1>(row, column, depth);
  }

  template <Operand OPERAND, int ROWS, int VECTORS>
  __attribute__((noinline)) void tile(int row, int64_t column, int depth) {
    const int64_t stride = OPERAND == KEYS ? key_width : KEY_BLOCK;
    const float* factors = (OPERAND == KEYS ? queries : scores) + row * stride;
    Floats sums[ROWS][VECTORS] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++) {
      const float* line = (OPERAND == KEYS ? matrix + k * KEY_BLOCK : values[k]) + column;
      Floats factor[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++) factor[r] = splat(factors[r * stride + k]);
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const Floats vector = in_register(load(line + v * LANES));
        UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] = multiply_add(factor[r], vector, sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      float* results = column + (OPERAND == KEYS ? scores + (row + r) * KEY_BLOCK : outputs + (row + r) * value_width);
      const float scale = OPERAND == KEYS ? layer.scale : fades[row + r];
      UNROLL for (int v = 0; v < VECTORS; v++, results += LANES) {
        store(results, OPERAND == KEYS ? sums[r][v] * scale : multiply_add(load(results), splat(scale), sums[r][v]));
      }
    }
  }
};
