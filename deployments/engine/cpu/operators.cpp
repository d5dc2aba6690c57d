// Offers the kernels as torch.ops.modelyard.*
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <numeric>
#include <vector>

#include "attention.h"
#include "linear.h"
#include "lora.h"
#include "quantile.h"
#include "quantized.h"
#include "read_ahead.h"
#include "recurrent.h"
#include "step.h"
#include "team.h"

namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

const float* numbers(Optional tensor) {
  TORCH_CHECK(!tensor || tensor->is_contiguous());
  return tensor ? tensor->const_data_ptr<float>() : nullptr;
}

// Calls `use` with a pointer to the weights, in the type that they are stored in.
void with_stored(const Tensor& weights, auto use) {
  switch (weights.scalar_type()) {
    case at::kBFloat16: return use(weights.const_data_ptr<c10::BFloat16>());
    case at::kHalf: return use(weights.const_data_ptr<c10::Half>());
    case at::kChar: return use(weights.const_data_ptr<int8_t>());
    default: return use(weights.const_data_ptr<float>());
  }
}

// Adds the update of each token's adapter, for the layer in this column of the AdapterStore's table. A grouped layer
// has `k` rows of outputs for each token, and perhaps the `groups` that they belong to.
void add_updates(const Tensor& outputs, const Tensor& inputs, const Tensor& adapters, const Tensor& table,
                 int64_t column, int64_t depth, int64_t k = 1, const int64_t* groups = nullptr) {
  TORCH_CHECK(adapters.is_contiguous() && table.is_contiguous() && 8 * table.size(2) == sizeof(LoraUpdate));
  const bool embeds = !inputs.is_floating_point();
  const Lora lora{(const LoraUpdate*)table.const_data_ptr<int64_t>() + column, table.size(1),
                  adapters.const_data_ptr<int32_t>(), groups, embeds ? nullptr : numbers(inputs),
                  embeds ? inputs.const_data_ptr<int64_t>() : nullptr, outputs.data_ptr<float>(),
                  adapters.numel(), k, inputs.dim() == 2 ? k : 1, depth, outputs.size(-1)};
  if (auto updated = lora.updated_rows(); !updated.empty()) {
    TORCH_CHECK(outputs.numel() == lora.tokens * k * lora.features,
                "an adapter updates a layer that does not see each token once");
    lora.run(std::move(updated));
  }
}

// The same, for the outputs of a layer that is not packed.
Tensor with_updates(const Tensor& given, const Tensor& inputs, const Tensor& adapters, const Tensor& table,
                    int64_t column, int64_t depth) {
  Tensor outputs = given.clone(at::MemoryFormat::Contiguous);
  add_updates(outputs, inputs.contiguous(), adapters, table, column, depth);
  return outputs;
}

template <bool GELU>
Tensor multiply(const Tensor& given, const Tensor& weights, Optional scales, Optional bias, int64_t features) {
  const int64_t pairs = weights.size(0) / 2, depth = weights.size(1);
  TORCH_CHECK(weights.is_contiguous() && weights.size(2) == PANEL && features <= 2 * pairs * PANEL);
  TORCH_CHECK(given.size(-1) == depth, "the layer takes ", depth, " features, not ", given.size(-1));
  const Tensor inputs = given.contiguous();
  at::DimVector shape(inputs.sizes());
  shape.back() = features;
  Tensor outputs = at::empty(shape, inputs.options());
  ReadAhead::begin_layer(weights);
  with_stored(weights, [&]<typename Stored>(const Stored* stored) {
    const Product<Stored, GELU> product{
        numbers(inputs), stored, numbers(scales), numbers(bias), outputs.data_ptr<float>(),
        inputs.numel() / depth, depth, features};
    const int threads = at::get_num_threads();
    if (product.rows >= ROWS_FOR_A_THREAD * threads) {
      return ThreadTeam::share(threads, [&](int part) { product.share_of_rows(part, threads).run(0, pairs); });
    }
    // Small tasks let a thread that has read ahead take more of them. With many rows, each would read the inputs again.
    const int64_t threads_share = (pairs + threads - 1) / threads;
    const int64_t size = std::min(threads_share, product.rows <= 2 ? 2 : product.fits_in_a_block() ? 1 : pairs);
    ThreadTeam::share(product.rows ? (pairs + size - 1) / size : 0, [&](int task) {
      product.run(task * size, std::min((task + 1) * size, pairs));
    });
  });
  return outputs;
}

Tensor linear(const Tensor& given, const Tensor& weights, Optional scales, Optional bias, int64_t features,
              Optional adapters, Optional table, int64_t column) {
  const Tensor inputs = given.contiguous(), outputs = multiply<false>(inputs, weights, scales, bias, features);
  if (adapters) add_updates(outputs, inputs, *adapters, *table, column, weights.size(1));
  return outputs;
}

Tensor gelu_tanh(const Tensor& given) {
  constexpr int64_t PART = 1 << 14;
  const Tensor inputs = given.contiguous();
  Tensor outputs = at::empty(inputs.sizes(), inputs.options());
  const float* from = numbers(inputs);
  float* to = outputs.data_ptr<float>();
  const int64_t count = inputs.numel();
  ThreadTeam::share((count + PART - 1) / PART, [=](int part) {
    const int64_t end = std::min((part + 1) * PART, count);
    int64_t at = part * PART;
    for (; at + LANES <= end; at += LANES) store(to + at, gelu_by_tanh(load(from + at)));
    for (; at < end; at++) to[at] = gelu_by_tanh(splat(from[at]))[0];
  });
  return outputs;
}

GroupValues group_values(Optional tensor, const Tensor& stored) {
  if (!tensor) return {};
  TORCH_CHECK(tensor->is_contiguous() && tensor->numel() * stored.size(2) == stored.numel());
  if (tensor->scalar_type() == at::kHalf) return {tensor->const_data_ptr(), GroupValues::HALF};
  if (tensor->scalar_type() == at::kBFloat16) return {tensor->const_data_ptr(), GroupValues::BFLOAT};
  return {numbers(tensor), GroupValues::FLOAT};
}

// Calls `use` with the decoder for these codes.
void with_decoder(int64_t bits, const float* codebook, auto use) {
  if (bits == 4) return codebook ? use(Codebook<4>{codebook}) : use(Numbers<4>{});
  if (!codebook) return use(Numbers<8>{});
  Float8::matches(codebook) ? use(Float8{}) : use(Codebook<8>{codebook});
}

// The weights meet the `rounded` inputs, if there are any. Adapters see the inputs as they are given.
Tensor quantized_linear(const Tensor& given, Optional rounded, const Tensor& stored, const Tensor& scales,
                        Optional offsets, Optional codebook, Optional order, Optional bias, int64_t bits, int64_t depth,
                        int64_t features, Optional adapters, Optional table, int64_t column) {
  const int64_t panels = stored.size(0), groups = stored.size(1), words = stored.size(2);
  TORCH_CHECK(stored.is_contiguous() && stored.size(3) == CODES_PANEL && features <= panels * CODES_PANEL);
  TORCH_CHECK((bits == 4 || bits == 8) && depth % groups == 0 && depth / groups * bits <= 32 * words);
  TORCH_CHECK(!codebook || codebook->numel() == 1 << bits);
  TORCH_CHECK(!order || (order->is_contiguous() && order->numel() == depth));
  TORCH_CHECK(given.size(-1) == depth, "the layer takes ", depth, " features, not ", given.size(-1));
  TORCH_CHECK(!rounded || rounded->sizes() == given.sizes());
  const Tensor inputs = rounded.value_or(given).contiguous();
  at::DimVector shape(inputs.sizes());
  shape.back() = features;
  Tensor outputs = at::empty(shape, inputs.options());
  const int64_t rows = inputs.numel() / depth;
  if (!rows) return outputs;
  const QuantizedMatrix matrix{
      (const uint32_t*)stored.const_data_ptr<int32_t>(), group_values(scales, stored), group_values(offsets, stored),
      order ? order->const_data_ptr<int64_t>() : nullptr, numbers(bias), groups, words, depth, features};
  const float* values = numbers(inputs);
  with_decoder(bits, numbers(codebook), [&]<typename Decoder>(const Decoder& decoder) {
    const QuantizedProduct<Decoder> product(matrix, decoder, rows, outputs.data_ptr<float>());
    const int threads = at::get_num_threads(), shares = std::clamp<int64_t>(rows / 8, 1, threads);
    auto prepare = [&](int share) {
      for (int64_t row = rows * share / shares; row < rows * (share + 1) / shares; row++) product.prepare(values, row);
    };
    shares == 1 ? prepare(0) : ThreadTeam::share(shares, prepare);
    const int parts = std::min<int64_t>(threads, panels);
    ThreadTeam::share(parts, [&](int part) { product.run(panels * part / parts, panels * (part + 1) / parts); });
  });
  if (adapters) add_updates(outputs, given.contiguous(), *adapters, *table, column, depth);
  return outputs;
}

// Sorts the rows by group, so that each group's weights are read once. PackedGroupedLinear describes the shapes.
Tensor grouped_linear(const Tensor& given, const Tensor& weights, Optional bias, Optional chosen, int64_t features,
                      Optional adapters, Optional table, int64_t column) {
  const int64_t count = weights.size(0), pairs = weights.size(1) / 2, depth = weights.size(2);
  const int64_t tokens = given.size(0), k = chosen ? chosen->size(1) : count;
  TORCH_CHECK(weights.is_contiguous() && weights.size(3) == PANEL && features <= 2 * pairs * PANEL);
  TORCH_CHECK(given.size(-1) == depth && (given.dim() == 2 || given.size(1) == k));
  TORCH_CHECK(!chosen || chosen->size(0) == tokens);
  const Tensor inputs = given.contiguous(), listed = chosen ? chosen->contiguous() : Tensor();
  const int64_t* groups = chosen ? listed.const_data_ptr<int64_t>() : nullptr;
  auto group_of = [&](int64_t row) { return groups ? groups[row] : row % k; };

  std::vector<int32_t> starts(count + 1), input_rows(tokens * k), output_rows(tokens * k), used;
  for (int64_t row = 0; row < tokens * k; row++) {
    TORCH_CHECK(0 <= group_of(row) && group_of(row) < count, "there is no group ", group_of(row));
    if (!starts[group_of(row) + 1]++) used.push_back(group_of(row));
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> next(starts);
  for (int64_t row = 0; row < tokens * k; row++) {
    const int32_t place = next[group_of(row)]++;
    input_rows[place] = inputs.dim() == 2 ? row / k : row;
    output_rows[place] = row;
  }

  Tensor outputs = at::empty({tokens, k, features}, inputs.options());
  const float *values = numbers(inputs), *biases = numbers(bias);
  float* results = outputs.data_ptr<float>();
  // Few groups are each split among the threads; of many, each is a task.
  const int threads = at::get_num_threads();
  const int parts = used.size() >= 8u * threads ? 1 : std::min<int64_t>(threads, pairs);
  with_stored(weights, [&]<typename Stored>(const Stored* stored) {
    ThreadTeam::share(used.size() * parts, [&](int task) {
      const int64_t group = used[task / parts], part = task % parts, first = starts[group];
      const Product<Stored> product{
          values, stored + group * 2 * pairs * depth * PANEL, nullptr, biases ? biases + group * features : nullptr,
          results, starts[group + 1] - first, depth, features, &input_rows[first], &output_rows[first]};
      product.run(pairs * part / parts, pairs * (part + 1) / parts);
    });
  });
  if (adapters) add_updates(outputs, inputs, *adapters, *table, column, depth, k, groups);
  return outputs;
}

Tensor dense_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

Heads heads_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.stride(-1) == 1 && tensor.size(-1) <= WIDEST_HEAD && tensor.size(-1) % HEAD_MULTIPLE == 0,
              "the kernel has no form for heads of width ", tensor.size(-1));
  return {tensor.data_ptr<float>(), tensor.stride(0), tensor.stride(1), tensor.stride(-2), tensor.size(-1)};
}

// Without new keys, every token sees all of its sequence: that is cross-attention. Without pages of values, the values
// are the first features of the keys: that is latent attention.
Tensor attend(const Tensor& given, Optional keys, Optional values, const Tensor& key_pages, Optional value_pages,
              int64_t value_width, const Tensor& query_starts, const Tensor& lengths, const Tensor& tables,
              double scale, int64_t window, double softcap, Optional sinks, Optional bias) {
  TORCH_CHECK(query_starts.is_contiguous() && lengths.is_contiguous() && tables.is_contiguous());
  const Tensor queries = dense_rows(given);
  const int chunks = lengths.size(0), key_heads = key_pages.size(1);
  Tensor outputs = at::empty({queries.size(0), queries.size(1), value_width}, queries.options());
  const PagedAttention attention{
      heads_of(queries), heads_of(key_pages), heads_of(value_pages.value_or(key_pages).narrow(3, 0, value_width)),
      heads_of(outputs), query_starts.const_data_ptr<int32_t>(), lengths.const_data_ptr<int32_t>(),
      tables.const_data_ptr<int32_t>(), tables.size(1), key_pages.size(2), queries.size(1) / key_heads,
      keys.has_value(), float(scale), float(softcap), int(window),
      numbers(sinks), numbers(bias), bias ? int(bias->size(1)) : 0};
  if (keys) attention.store(heads_of(dense_rows(*keys)), attention.keys, chunks, key_heads);
  if (values) attention.store(heads_of(dense_rows(*values)), attention.values, chunks, key_heads);

  const std::vector<Rows> tasks = attention.tasks(chunks, key_heads, at::get_num_threads());
  ThreadTeam::share(tasks.size(), [&](int index) { AttentionTask(attention, tasks[index]).run(); });
  return outputs;
}

Chunks chunks_of(const Tensor& query_starts, const Tensor& slots, const Tensor& states) {
  TORCH_CHECK(query_starts.is_contiguous() && slots.is_contiguous() && states.is_contiguous());
  return {query_starts.const_data_ptr<int32_t>(), slots.const_data_ptr<int64_t>(), states.data_ptr<float>(),
          states.stride(0)};
}

Tensor causal_conv(const Tensor& given, const Tensor& given_taps, const Tensor& states, const Tensor& query_starts,
                   const Tensor& slots) {
  const Tensor inputs = given.contiguous(), taps = given_taps.contiguous();
  const int64_t channels = inputs.size(1), blocks = (channels + CONV_BLOCK - 1) / CONV_BLOCK;
  TORCH_CHECK(taps.size(1) == channels && states.size(2) == channels && states.size(1) == taps.size(0) - 1);
  Tensor outputs = at::empty(inputs.sizes(), inputs.options());
  const CausalConv conv{chunks_of(query_starts, slots, states), numbers(inputs), numbers(taps),
                        outputs.data_ptr<float>(), channels, taps.size(0)};
  ThreadTeam::share(slots.size(0) * blocks, [&](int task) { conv.run(task / blocks, task % blocks * CONV_BLOCK); });
  return outputs;
}

Tensor gated_delta_rule(const Tensor& given_queries, const Tensor& given_keys, const Tensor& given_values,
                        const Tensor& given_decay, const Tensor& given_beta, const Tensor& states,
                        const Tensor& query_starts, const Tensor& slots) {
  const Tensor queries = given_queries.contiguous(), keys = given_keys.contiguous(), values = given_values.contiguous();
  const Tensor decay = given_decay.contiguous(), beta = given_beta.contiguous();
  const int64_t heads = values.size(1);
  TORCH_CHECK(states.size(1) == heads && states.size(2) == keys.size(2) && states.size(3) == values.size(2));
  TORCH_CHECK(values.size(2) % LANES == 0 && heads % keys.size(1) == 0 && queries.sizes() == keys.sizes());
  Tensor outputs = at::empty(values.sizes(), values.options());
  const GatedDeltaRule rule{chunks_of(query_starts, slots, states), numbers(queries), numbers(keys), numbers(values),
                            numbers(decay), numbers(beta), outputs.data_ptr<float>(),
                            keys.size(1), heads, keys.size(2), values.size(2)};
  ThreadTeam::share(slots.size(0) * heads, [&](int task) { rule.run(task / heads, task % heads); });
  return outputs;
}

Tensor weighted_quantile(const Tensor& given_keys, const Tensor& given_weights, const Tensor& given_shares) {
  const Tensor keys = given_keys.contiguous(), weights = given_weights.contiguous(), shares = given_shares.contiguous();
  const int64_t rows = keys.size(0), size = keys.size(1);
  TORCH_CHECK(weights.sizes() == keys.sizes() && shares.numel() == rows);
  Tensor outputs = at::empty({rows, 1}, keys.options());
  const float *key = numbers(keys), *weight = numbers(weights);
  const double* share = shares.const_data_ptr<double>();
  float* results = outputs.data_ptr<float>();
  ThreadTeam::share(rows, [&](int row) {
    results[row] = quantile(key + row * size, weight + row * size, size, share[row]);
  });
  return outputs;
}

}  // namespace

TORCH_LIBRARY(modelyard, library) {
  library.class_<CompiledStep>("CompiledStep")
      .def(torch::init<std::string, std::vector<Tensor>>())
      .def("run", &CompiledStep::run);
  library.def("panel_width() -> int", []() -> int64_t { return PANEL; });
  library.def(
      "linear(Tensor inputs, Tensor weights, Tensor? scales, Tensor? bias, int features, Tensor? adapters=None, "
      "Tensor? table=None, int column=0) -> Tensor");
  library.def("linear_gelu(Tensor inputs, Tensor weights, Tensor? scales, Tensor? bias, int features) -> Tensor");
  library.def("gelu_tanh(Tensor inputs) -> Tensor");
  library.def(
      "quantized_linear(Tensor inputs, Tensor? rounded, Tensor stored, Tensor scales, Tensor? offsets, "
      "Tensor? codebook, Tensor? order, Tensor? bias, int bits, int depth, int features, Tensor? adapters=None, "
      "Tensor? table=None, int column=0) -> Tensor");
  library.def(
      "with_updates(Tensor outputs, Tensor inputs, Tensor adapters, Tensor table, int column, int depth) -> Tensor");
  library.def(
      "grouped_linear(Tensor inputs, Tensor weights, Tensor? bias, Tensor? groups, int features, "
      "Tensor? adapters=None, Tensor? table=None, int column=0) -> Tensor");
  library.def("weighted_quantile(Tensor keys, Tensor weights, Tensor shares) -> Tensor");
  // These schemas leave out that the pages and states are written to. Within a step no other call reads them, and a
  // compiler that knew would copy them.
  library.def(
      "attend(Tensor queries, Tensor? keys, Tensor? values, Tensor key_pages, Tensor? value_pages, int value_width, "
      "Tensor query_starts, Tensor lengths, Tensor tables, float scale, int window, float softcap, Tensor? sinks, "
      "Tensor? bias) -> Tensor");
  library.def("causal_conv(Tensor inputs, Tensor taps, Tensor states, Tensor query_starts, Tensor slots) -> Tensor");
  library.def(
      "gated_delta_rule(Tensor queries, Tensor keys, Tensor values, Tensor decay, Tensor beta, Tensor states, "
      "Tensor query_starts, Tensor slots) -> Tensor");
}

TORCH_LIBRARY_IMPL(modelyard, CPU, library) {
  library.impl("linear", linear);
  library.impl("linear_gelu", multiply<true>);
  library.impl("gelu_tanh", gelu_tanh);
  library.impl("quantized_linear", quantized_linear);
  library.impl("with_updates", with_updates);
  library.impl("grouped_linear", grouped_linear);
  library.impl("weighted_quantile", weighted_quantile);
  library.impl("attend", attend);
  library.impl("causal_conv", causal_conv);
  library.impl("gated_delta_rule", gated_delta_rule);
}
