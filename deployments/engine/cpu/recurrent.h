// The two recurrent parts of a gated delta network. Each continues from its slot's state and advances it in place.
#pragma once

#include <algorithm>

#include "vectors.h"

constexpr int64_t CONV_BLOCK = 1024;  // channels in one task

struct Chunks {
  const int32_t* query_starts;
  const int64_t* slots;
  float* states;
  int64_t slot_stride;

  float* state(int chunk) const { return states + slots[chunk] * slot_stride; }
};

// A depthwise convolution. Its state is [size - 1, channels]: the inputs that came before the chunk.
struct CausalConv {
  Chunks chunks;
  const float *inputs, *taps;  // [tokens, channels] and [size, channels]
  float* outputs;
  int64_t channels, size;

  void run(int chunk, int64_t first_channel) const {
    const int64_t start = chunks.query_starts[chunk], count = chunks.query_starts[chunk + 1] - start;
    const int64_t width = std::min(CONV_BLOCK, channels - first_channel);
    float* state = chunks.state(chunk) + first_channel;
    auto joined = [&](int64_t row) -> const float* {  // the rows of the state, then those of the chunk
      return row < size - 1 ? state + row * channels : inputs + (start + row - (size - 1)) * channels + first_channel;
    };
    for (int64_t token = 0; token < count; token++) {
      float* output = outputs + (start + token) * channels + first_channel;
      std::fill_n(output, width, 0.f);
      for (int64_t j = 0; j < size; j++) {
        const float *input = joined(token + j), *tap = taps + j * channels + first_channel;
#pragma omp simd
        for (int64_t channel = 0; channel < width; channel++) output[channel] += input[channel] * tap[channel];
      }
    }
    for (int64_t row = 0; row < size - 1; row++) std::copy_n(joined(count + row), width, state + row * channels);
  }
};

// For each token and head, with a state S of [key width, value width]:
//
//   S = decay * S;   S += outer(key, beta * (value - key @ S));   output = query @ S
//
// The columns of S are independent of each other, so a block of them goes through all the chunk's tokens at a time.
struct GatedDeltaRule {
  Chunks chunks;
  const float *queries, *keys;  // [tokens, key_heads, key_width]
  const float* values;          // this and `outputs`: [tokens, heads, value_width]
  const float *decays, *betas;  // [tokens, heads]
  float* outputs;
  int64_t key_heads, heads, key_width, value_width;

  void run(int chunk, int head) const { blocks<LANES == 16 ? 8 : 4>(chunk, head, 0); }

 private:
  template <int VECTORS>
  void blocks(int chunk, int head, int64_t column) const {
    for (; column + VECTORS * LANES <= value_width; column += VECTORS * LANES) block<VECTORS>(chunk, head, column);
    if constexpr (VECTORS > 1) blocks<VECTORS / 2>(chunk, head, column);
  }

  template <int VECTORS>
  void block(int chunk, int head, int64_t column) const {
    const int64_t rows = key_width, stride = value_width, key_head = head / (heads / key_heads);
    float* state = chunks.state(chunk) + head * rows * stride + column;
    for (int64_t token = chunks.query_starts[chunk]; token < chunks.query_starts[chunk + 1]; token++) {
      const float* query = queries + (token * key_heads + key_head) * rows;
      const float* key = keys + (token * key_heads + key_head) * rows;
      const int64_t offset = (token * heads + head) * stride + column;
      const float decay = decays[token * heads + head], beta = betas[token * heads + head];

      Floats delta[VECTORS] = {}, output[VECTORS] = {};
      for (int64_t i = 0; i < rows; i++) {
        UNROLL for (int v = 0; v < VECTORS; v++) delta[v] += key[i] * load(state + i * stride + v * LANES);
      }
      UNROLL for (int v = 0; v < VECTORS; v++) delta[v] = beta * (load(values + offset + v * LANES) - decay * delta[v]);
      for (int64_t i = 0; i < rows; i++) {
        const float k = key[i], q = query[i];
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Floats updated = decay * load(state + i * stride + v * LANES) + k * delta[v];
          std::memcpy(state + i * stride + v * LANES, &updated, sizeof updated);
          output[v] += q * updated;
        }
      }
      UNROLL for (int v = 0; v < VECTORS; v++) std::memcpy(outputs + offset + v * LANES, &output[v], sizeof output[v]);
    }
  }
};
