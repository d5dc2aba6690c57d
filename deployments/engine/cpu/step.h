// Holds a compiled step with its weights and cache. torch's own binding would keep the GIL for the whole step.
#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/custom_class.h>

#include "read_ahead.h"
#include "team.h"

struct CompiledStep : torch::CustomClassHolder {
  // Beyond this many tokens, the compiler's own loops are worth their parallel regions.
  static constexpr int64_t FEW_TOKENS = 64;

  torch::inductor::AOTIModelPackageLoader loader;
  std::vector<at::Tensor> fixed;
  ReadAhead read_ahead;

  CompiledStep(const std::string& package, std::vector<at::Tensor> fixed)
      : loader(package, "model", /*run_single_threaded=*/true), fixed(std::move(fixed)) {}

  at::Tensor run(std::vector<at::Tensor> inputs, int64_t tokens) {
    inputs.insert(inputs.end(), fixed.begin(), fixed.end());
    at::Tensor logits;
    auto work = [&] { logits = loader.boxed_run(std::move(inputs)).at(0); };
    if (tokens > FEW_TOKENS) {
      work();
    } else {
      const ReadAhead::Scope scope(read_ahead);
      ThreadTeam::lead(work, [this, cursor = ReadAhead::Cursor()](int thread, int threads) mutable {
        return read_ahead.advance(cursor, thread, threads);
      });
    }
    return logits;
  }
};
