// torchrun --standalone --nproc-per-node 4 --no-python ./train TP STEPS CHECKPOINT
//
// Trains a transformer with tensor parallel over TP ranks, and sharded data parallel over the rest.
// It goes on from the checkpoint if there is one. A plain copy trains beside it, as a check.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "transformer.h"

namespace sw = shardwright::api;

namespace {

// Each row counts up from a start and by a stride of its own.
torch::Tensor batch_for(int64_t step) {
  const torch::Tensor rows = torch::arange(12).unsqueeze(1) + 12 * step;
  return (7 * rows + (rows % 3 + 1) * torch::arange(17)) % kVocabulary;
}

std::shared_ptr<Transformer> make_model() {
  torch::manual_seed(0);
  return std::make_shared<Transformer>();
}

// The same training in plain libtorch.
class Reference {
 public:
  void take_step(int64_t step) {
    optimizer_.zero_grad();
    model_->forward(batch_for(step)).backward();
    torch::nn::utils::clip_grad_norm_(model_->parameters(), 0.5);
    optimizer_.step();
  }

  void expect_same_gradients(const sw::Tensors& parameters) const {
    for (const auto& entry : model_->named_parameters()) {
      const torch::Tensor& expected = entry.value().grad();
      const torch::Tensor error = sw::full_tensor(parameters.at(entry.key()).grad()) - expected;
      if (!(error.abs().max() <= 1e-4 * expected.abs().max()).item<bool>())
        throw std::runtime_error("the gradient of " + entry.key() + " is not one process's");
    }
  }

 private:
  std::shared_ptr<Transformer> model_ = make_model();
  torch::optim::AdamW optimizer_{model_->parameters(), torch::optim::AdamWOptions(3e-3)};
};

void train(int tp, int64_t steps, const std::filesystem::path& checkpoint) {
  const sw::Job job;
  const sw::Mesh mesh(job, {job.size() / std::max(tp, 1), tp}, {"dp", "tp"});
  const std::shared_ptr<Transformer> model = make_model();
  sw::parallelize_module(*model, mesh["tp"],
                         {{"embedding", sw::Style::kRowwise},
                          {"blocks.*.query", sw::Style::kColwise},
                          {"blocks.*.key", sw::Style::kColwise},
                          {"blocks.*.value", sw::Style::kColwise},
                          {"blocks.*.output", sw::Style::kRowwise},
                          {"blocks.*.up", sw::Style::kColwise},
                          {"blocks.*.down", sw::Style::kRowwise},
                          {"head", sw::Style::kColwise}});
  const sw::ShardedModel sharded(*model, mesh["dp"], {"blocks.*"});
  torch::optim::AdamW optimizer(sharded.parameters(), torch::optim::AdamWOptions(3e-3));

  const torch::Tensor done = torch::zeros({}, torch::kLong);
  const sw::State state{sharded.named_parameters(), &optimizer, {{"step", done}}};
  if (std::filesystem::exists(checkpoint)) sw::load(job, state, checkpoint);
  Reference reference;
  for (int64_t step = 0; step < done.item<int64_t>(); ++step) reference.take_step(step);

  for (auto step = done.item<int64_t>(); step < steps; done.fill_(++step)) {
    optimizer.zero_grad();
    const torch::Tensor own = batch_for(step).tensor_split(mesh["dp"].size())[mesh["dp"].index()];
    const torch::Tensor loss = sw::forward(model, own);
    loss.backward();
    torch::nn::utils::clip_grad_norm_(sharded.parameters(), 0.5);
    optimizer.step();

    reference.take_step(step);
    reference.expect_same_gradients(sharded.named_parameters());
    const torch::Tensor sum =
        sw::from_local(sw::full_tensor(loss.detach()), mesh["dp"], {sw::Partial()});
    const double mean = sum.item<double>() / mesh["dp"].size();
    if (job.rank() == 0) std::cout << "step " << step + 1 << ": loss " << mean << '\n';
  }
  sw::save(job, state, checkpoint);
  if (job.rank() == 0) std::cout << "Every gradient matches one process.\n";
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count != 4) throw std::invalid_argument("usage: train TP STEPS CHECKPOINT");
    train(std::stoi(words[1]), std::stoll(words[2]), words[3]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
