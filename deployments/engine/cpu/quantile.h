// One row of `weighted_quantile` in sampling/truncation.py, which describes it.
#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

// The first bin whose weight takes the total beyond `remaining`, or else the last that has any weight. Takes the
// weight of the bins before it from `remaining`.
inline uint32_t find_bin(const std::vector<double>& histogram, double& remaining) {
  uint32_t last = histogram.size() - 1, bin = 0;
  while (last > 0 && !(histogram[last] > 0)) last--;
  for (; bin < last && histogram[bin] <= remaining; bin++) remaining -= histogram[bin];
  return bin;
}

inline float quantile(const float* keys, const float* weights, int64_t size, double share) {
  auto bits = [&](int64_t index) { return std::bit_cast<uint32_t>(keys[index]) & 0x7fffffff; };
  std::vector<double> histogram(1 << 11);
  for (int64_t index = 0; index < size; index++) histogram[bits(index) >> 20] += weights[index];
  double remaining = share * std::accumulate(histogram.begin(), histogram.end(), 0.0);
  uint32_t found = find_bin(histogram, remaining);

  std::vector<int32_t> candidates;  // the other two passes need only the keys in that bin
  for (int64_t index = 0; index < size; index++) {
    if (bits(index) >> 20 == found) candidates.push_back(index);
  }
  for (int shift : {10, 0}) {
    histogram.assign(1 << 10, 0);
    for (int32_t index : candidates) {
      if (bits(index) >> (shift + 10) == found) histogram[bits(index) >> shift & 1023] += weights[index];
    }
    found = found << 10 | find_bin(histogram, remaining);
  }
  return std::bit_cast<float>(found);
}
