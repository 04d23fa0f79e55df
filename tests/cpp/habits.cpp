// What libtorch's users do by habit must work, or be refused. test_cpp_api.py runs it on two ranks.

#include <shardwright/shardwright.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace sw = shardwright::api;
using torch::nn::Linear;
using torch::nn::Sequential;

namespace {

Sequential make_model() {
  torch::manual_seed(0);
  return Sequential(Linear(4, 4), Linear(4, 4));
}

void run_passes(Sequential& model) { sw::forward(model, torch::ones({2, 4})).sum().backward(); }

void expect_refusal(const std::string& words, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return;
    throw;
  }
  throw std::runtime_error("no refusal with the words: " + words);
}

void zero_grad_on_the_model_works(const sw::Mesh& mesh) {
  Sequential model = make_model();
  Sequential reference = make_model();
  const sw::ShardedModel sharded(*model, mesh, {});
  for (Sequential* own : {&model, &reference}) {
    run_passes(*own);
    (*own)->zero_grad();
    run_passes(*own);
    run_passes(*own);
  }
  const torch::Tensor gradient = sw::full_tensor(sharded.named_parameters().at("0.weight").grad());
  TORCH_CHECK(gradient.allclose(reference->parameters()[0].grad()));
}

void a_sharded_models_own_parameters_are_refused(const sw::Mesh& mesh) {
  Sequential model = make_model();
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const sw::ShardedModel sharded(*model, mesh, {});
  const std::string words = "only while the module is called through";
  expect_refusal(words, [&] { model->forward(torch::ones({2, 4})); });
  expect_refusal(words, [&] { model->parameters()[0].sum(); });
  optimizer.zero_grad();
  run_passes(model);
  expect_refusal(words, [&] { optimizer.step(); });
}

void what_splitting_would_undo_is_refused(const sw::Mesh& mesh) {
  Sequential model = make_model();
  const auto split = [&] { sw::parallelize_module(*model, mesh, {{"0", sw::Style::kColwise}}); };
  {
    const torch::optim::SGD optimizer(model->parameters(), 0.1);
    expect_refusal("Make optimizers after", split);
  }
  model->parameters()[2].set_data(model->parameters()[0]);
  expect_refusal("1.weight shares its memory with 0.weight", split);
  expect_refusal("shares its memory", [&] { const sw::ShardedModel sharded(*model, mesh, {}); });
}

void a_checkpoint_is_checked_as_in_python(const sw::Job& job, const std::string& folder) {
  const torch::Tensor own = torch::full({2}, 1.0 * job.rank());
  expect_refusal("x counts as replicated",
                 [&] { sw::save(job, {.others = {{"x", own}}}, folder); });
  sw::save(job, {{{"first", torch::ones({2})}, {"second", torch::zeros({2})}}}, folder);
  expect_refusal("model/second is in", [&] { sw::load(job, {{{"first", own}}}, folder); });
  expect_refusal("is tied to", [&] { sw::load(job, {{{"first", own}, {"second", own}}}, folder); });
  TORCH_CHECK(own.eq(job.rank()).all().item<bool>());
  sw::load(job, {.others = {{"model/first", own}}}, folder);
  TORCH_CHECK(own.eq(1).all().item<bool>());
}

}  // namespace

int main(int /*count*/, char** arguments) {
  try {
    const sw::Job job;
    const sw::Mesh mesh(job, {job.size()}, {"all"});
    zero_grad_on_the_model_works(mesh);
    a_sharded_models_own_parameters_are_refused(mesh);
    what_splitting_would_undo_is_refused(mesh);
    a_checkpoint_is_checked_as_in_python(job, arguments[1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
