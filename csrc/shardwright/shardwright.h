#pragma once

// The C++ API. It needs libtorch and no Python. Every rank must make the same calls in the same
// order. A wrong argument throws std::invalid_argument, and a failure of the job c10::DistError.

#include <ATen/core/Tensor.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#define SHARDWRIGHT_API __attribute__((visibility("default")))

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace torch::nn {
class Module;
}

namespace torch::optim {
class AdamW;
}

namespace shardwright {
class Communicator;
class DeviceMesh;
}  // namespace shardwright

namespace shardwright::api {

// This process's place in the job that torchrun describes, or a job of one without it. Meshes and
// their tensors can no longer communicate once it is gone.
class SHARDWRIGHT_API Job {
 public:
  // Makes the backend of one group, such as a c10d::ProcessGroupNCCL.
  using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
      const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
      std::chrono::milliseconds timeout)>;

  // On CPUs.
  Job();
  // On an accelerator. `device` must be this process's current one.
  Job(c10::Device device, BackendFactory factory);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int rank() const;
  int size() const;
  c10::Device device() const { return device_; }

 private:
  friend struct Internals;

  c10::Device device_;
  std::shared_ptr<Communicator> communicator_;
};

// The job's ranks on a grid, the last axis innermost.
class SHARDWRIGHT_API Mesh {
 public:
  Mesh(const Job& job, const std::vector<int>& shape, const std::vector<std::string>& names);

  // The ranks along one axis that this rank is among.
  Mesh operator[](const std::string& axis) const;
  int size() const;
  // This rank's position, counting through all axes.
  int index() const;

 private:
  friend struct Internals;

  explicit Mesh(const DeviceMesh& mesh) : mesh_(&mesh) {}

  const DeviceMesh* mesh_;
};

struct Replicate {};
struct Shard {
  int dim = 0;
};
// A pending sum.
struct Partial {};
// One for each axis of a mesh.
using Placements = std::vector<std::variant<Replicate, Shard, Partial>>;

// A distributed tensor is an at::Tensor with the global shape, on which all operators work. These
// do what their namesakes in Python do.
SHARDWRIGHT_API bool is_dtensor(const at::Tensor& tensor);
SHARDWRIGHT_API at::Tensor distribute_tensor(const at::Tensor& tensor, const Mesh& mesh,
                                             const Placements& placements);
SHARDWRIGHT_API at::Tensor from_local(const at::Tensor& local, const Mesh& mesh,
                                      const Placements& placements);
SHARDWRIGHT_API at::Tensor redistribute(const at::Tensor& tensor, const Mesh& mesh,
                                        const Placements& placements);
// Both give a plain tensor back as it is.
SHARDWRIGHT_API at::Tensor to_local(const at::Tensor& tensor);
SHARDWRIGHT_API at::Tensor full_tensor(const at::Tensor& tensor);

// Splits a Linear by its outputs or its inputs, and an Embedding by its features or its rows.
enum class Style : uint8_t { kColwise, kRowwise };

// Tensor parallel over a mesh of one axis. The plan's keys are the names of modules, in which `*`
// stands for any part of one level. All parameters get the values of the mesh's first rank.
SHARDWRIGHT_API void parallelize_module(torch::nn::Module& model, const Mesh& mesh,
                                        const std::map<std::string, Style>& plan);

using Tensors = std::map<std::string, at::Tensor>;

// Sharded data parallel over a mesh of one axis. Each rank runs its own samples, and gradients are
// averaged. The model and each block that is named must then be called through `forward`, because
// their own parameters have data only while they run. The model must outlive this.
class SHARDWRIGHT_API ShardedModel {
 public:
  ShardedModel(torch::nn::Module& model, const Mesh& mesh, const std::vector<std::string>& blocks);
  ~ShardedModel();
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;

  // The shards, for an optimizer, for clipping and for a checkpoint.
  const Tensors& named_parameters() const;
  std::vector<at::Tensor> parameters() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Runs `call` with the module's parameters gathered, if it is sharded.
SHARDWRIGHT_API at::Tensor with_gathered(const torch::nn::Module& module,
                                         const std::function<at::Tensor()>& call);

// `module->forward(arguments...)`, for a module that may be sharded.
template <typename Holder, typename... Arguments>
at::Tensor forward(Holder& module, const Arguments&... arguments) {
  return with_gathered(*module, [&] { return module->forward(arguments...); });
}

struct State {
  // Parameters and buffers, by name.
  Tensors model;
  // Its parameters must be among those.
  torch::optim::AdamW* optimizer = nullptr;
  // Anything else, such as the step.
  Tensors others;
};

// A checkpoint in the format of the Python package, which loads under any layout and rank count. It
// appears whole or not at all, and `load` checks all that it needs before it changes anything.
// Either throws on all ranks or on none.
SHARDWRIGHT_API void save(const Job& job, const State& state, const std::filesystem::path& folder);
SHARDWRIGHT_API void load(const Job& job, const State& state, const std::filesystem::path& folder);

}  // namespace shardwright::api
