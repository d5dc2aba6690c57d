// Offers the kernels as torch.ops.modelyard.*
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <vector>

#include "attention.h"
#include "team.h"
#include "linear.h"
#include "step.h"

namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

const float* numbers(Optional tensor) {
  TORCH_CHECK(!tensor || tensor->is_contiguous());
  return tensor ? tensor->const_data_ptr<float>() : nullptr;
}

Tensor linear(const Tensor& given, const Tensor& weights, Optional scales, Optional bias, int64_t features) {
  const int64_t pairs = weights.size(0) / 2, depth = weights.size(1);
  TORCH_CHECK(weights.is_contiguous() && weights.size(2) == PANEL && features <= 2 * pairs * PANEL);
  TORCH_CHECK(given.size(-1) == depth, "the layer takes ", depth, " features, not ", given.size(-1));
  const Tensor inputs = given.contiguous();
  at::DimVector shape(inputs.sizes());
  shape.back() = features;
  Tensor outputs = at::empty(shape, inputs.options());
  auto multiply = [&]<typename Stored>(const Stored* stored) {
    const Product<Stored> product{
        numbers(inputs), stored, numbers(scales), numbers(bias), outputs.data_ptr<float>(),
        inputs.numel() / depth, depth, features};
    const int parts = product.rows ? std::min<int64_t>(at::get_num_threads(), pairs) : 0;
    ThreadTeam::share(parts, [&](int part) { product.run(pairs * part / parts, pairs * (part + 1) / parts); });
  };
  switch (weights.scalar_type()) {
    case at::kBFloat16: multiply(weights.const_data_ptr<c10::BFloat16>()); break;
    case at::kHalf: multiply(weights.const_data_ptr<c10::Half>()); break;
    case at::kChar: multiply(weights.const_data_ptr<int8_t>()); break;
    default: multiply(weights.const_data_ptr<float>());
  }
  return outputs;
}

Tensor dense_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

Heads heads_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.stride(-1) == 1 && tensor.size(-1) <= WIDEST_HEAD && tensor.size(-1) % SUMS == 0,
              "the kernel has no form for heads of width ", tensor.size(-1));
  return {tensor.data_ptr<float>(), tensor.stride(0), tensor.stride(1), tensor.stride(-2), tensor.size(-1)};
}

// Without new keys and values, every token sees all of its sequence: that is cross-attention.
Tensor attend(const Tensor& given, Optional keys, Optional values, const Tensor& key_pool, const Tensor& value_pool,
              const Tensor& query_starts, const Tensor& lengths, const Tensor& tables, double scale, int64_t window,
              double softcap, Optional sinks, Optional bias) {
  TORCH_CHECK(query_starts.is_contiguous() && lengths.is_contiguous() && tables.is_contiguous());
  const Tensor queries = dense_rows(given);
  const int chunks = lengths.size(0), key_heads = key_pool.size(1);
  Tensor outputs = at::empty({queries.size(0), queries.size(1), value_pool.size(3)}, queries.options());
  const PagedAttention attention{
      heads_of(queries), heads_of(key_pool), heads_of(value_pool), heads_of(outputs),
      query_starts.const_data_ptr<int32_t>(), lengths.const_data_ptr<int32_t>(), tables.const_data_ptr<int32_t>(),
      tables.size(1), key_pool.size(2), queries.size(1) / key_heads, keys.has_value(), float(scale), float(softcap),
      int(window), numbers(sinks), numbers(bias), bias ? int(bias->size(1)) : 0};
  if (keys) {
    attention.store(heads_of(dense_rows(*keys)), attention.keys, chunks, key_heads);
    attention.store(heads_of(dense_rows(values.value())), attention.values, chunks, key_heads);
  }

  std::vector<Rows> tasks;
  for (int head = 0; head < key_heads; head++) {  // sequences that share a prefix then find its keys in the cache
    for (int chunk = 0; chunk < chunks; chunk++) {
      const int rows = (attention.query_starts[chunk + 1] - attention.query_starts[chunk]) * attention.group;
      for (int first = 0; first < rows; first += 2 * LANES) {
        tasks.push_back({chunk, head, first, std::min(2 * LANES, rows - first)});
      }
    }
  }
  ThreadTeam::share(tasks.size(), [&](int index) {
    tasks[index].count > LANES ? attention.run<2>(tasks[index]) : attention.run<1>(tasks[index]);
  });
  return outputs;
}

}  // namespace

TORCH_LIBRARY(modelyard, library) {
  library.class_<CompiledStep>("CompiledStep")
      .def(torch::init<std::string, std::vector<Tensor>>())
      .def("run", &CompiledStep::run);
  library.def("panel_width() -> int", []() -> int64_t { return PANEL; });
  library.def("linear(Tensor inputs, Tensor weights, Tensor? scales, Tensor? bias, int features) -> Tensor");
  // The schema leaves out that the pools are written to. Within a step no other call reads those slots, and a
  // compiler that knew would copy the pools.
  library.def(
      "attend(Tensor queries, Tensor? keys, Tensor? values, Tensor key_pool, Tensor value_pool, Tensor query_starts, "
      "Tensor lengths, Tensor tables, float scale, int window, float softcap, Tensor? sinks, Tensor? bias) -> Tensor");
}

TORCH_LIBRARY_IMPL(modelyard, CPU, library) {
  library.impl("linear", linear);
  library.impl("attend", attend);
}
