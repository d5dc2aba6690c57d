// Lets waiting threads bring the next layers' weights into their caches.
//
// A step of few tokens is bound by reading the weights. Between two layers the leading thread alone dispatches
// operators and runs norms, and memory would rest. Every step reads the same weights in the same order.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "vectors.h"

class ReadAhead {
 public:
  // How far one thread has come.
  struct Cursor {
    size_t layer = 0, offset = 0;
  };

  // Brackets a step, on the leading thread.
  class Scope {
   public:
    explicit Scope(ReadAhead& owner) { (current = &owner)->next = 0; }
    ~Scope() {
      if (!current->learned.empty()) current->layers = std::exchange(current->learned, {});
      current = nullptr;
    }
  };

  // A layer calls this as it begins. The first step thereby teaches the order.
  static void begin_layer(const at::Tensor& weights) {
    if (!current) return;
    if (current->layers.empty()) current->learned.push_back(weights);
    current->next++;
  }

  // Reads a little more of the part that ThreadTeam::share will give this thread. False if it is far enough ahead.
  bool advance(Cursor& cursor, int thread, int threads) const {
    const size_t first = next;
    if (cursor.layer < first) cursor = {first, 0};
    if (cursor.layer >= std::min(first + LAYERS, layers.size())) return false;
    const at::Tensor& layer = layers[cursor.layer];
    const size_t share = layer.nbytes() / threads;
    if (cursor.offset + STREAMS * PAGE > std::min(share, MOST_BYTES)) {
      cursor = {cursor.layer + 1, 0};
      return true;
    }
    const char* from = (const char*)layer.const_data_ptr() + share * thread + cursor.offset;
    for (size_t line = 0; line < PAGE; line += 64) {
      UNROLL for (size_t stream = 0; stream < STREAMS; stream++) touch(from + stream * PAGE + line);
    }
    cursor.offset += STREAMS * PAGE;
    return true;
  }

 private:
  static constexpr size_t LAYERS = 2, MOST_BYTES = 1 << 20;  // of each; more would not stay in the caches
  static constexpr size_t STREAMS = 4, PAGE = 4096;  // memory is fastest when read at several places at once
  static inline thread_local ReadAhead* current = nullptr;

  std::vector<at::Tensor> layers, learned;  // not their addresses: between steps, weights may move to a mapped file
  std::atomic<size_t> next = 0;  // the first layer that has not begun
};
