#pragma once

#include <shardwright/shardwright.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

// An ordinary libtorch model. Only its call of each block knows of Shardwright.

constexpr int64_t kVocabulary = 101;
constexpr int64_t kWidth = 48;
constexpr int64_t kHeads = 4;

struct Block : torch::nn::Module {
  torch::Tensor forward(torch::Tensor rows) {
    const torch::Tensor normed = first_norm(rows);
    const auto heads = [&](torch::nn::Linear& layer) {
      return layer(normed).unflatten(-1, {kHeads, -1}).transpose(1, 2);
    };
    const torch::Tensor attended = torch::scaled_dot_product_attention(
        heads(query), heads(key), heads(value), {}, 0, /*is_causal=*/true);
    rows = rows + output(attended.transpose(1, 2).flatten(2));
    return rows + down(torch::gelu(up(second_norm(rows))));
  }

  torch::nn::Linear linear(const char* name, int64_t inputs, int64_t outputs, bool bias = true) {
    return register_module(name,
                           torch::nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(bias)));
  }
  torch::nn::LayerNorm norm(const char* name) {
    return register_module(name, torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})));
  }

  torch::nn::LayerNorm first_norm = norm("first_norm");
  torch::nn::Linear query = linear("query", kWidth, kWidth);
  torch::nn::Linear key = linear("key", kWidth, kWidth, false);
  torch::nn::Linear value = linear("value", kWidth, kWidth);
  torch::nn::Linear output = linear("output", kWidth, kWidth);
  torch::nn::LayerNorm second_norm = norm("second_norm");
  torch::nn::Linear up = linear("up", kWidth, 4 * kWidth);
  torch::nn::Linear down = linear("down", 4 * kWidth, kWidth);
};

struct Transformer : torch::nn::Module {
  Transformer() {
    for (int index = 0; index < 2; ++index) blocks->push_back(std::make_shared<Block>());
  }

  // The loss of predicting each token from those before it.
  torch::Tensor forward(const torch::Tensor& ids) {
    torch::Tensor rows = embedding(ids.slice(1, 0, -1));
    for (size_t index = 0; index < blocks->size(); ++index) {
      const std::shared_ptr<Block> block = blocks->ptr<Block>(index);
      rows = shardwright::api::forward(block, rows);
    }
    return torch::cross_entropy_loss(head(rows).flatten(0, 1), ids.slice(1, 1).flatten());
  }

  torch::nn::Embedding embedding =
      register_module("embedding", torch::nn::Embedding(kVocabulary, kWidth));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kVocabulary));
};
