// The executor of a step.

#include <ATen/Functions.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/kernels/random.h"
#include "shardwright/runtime/step/executor.h"
#include "shardwright/runtime/step/host_memory_meter.h"

namespace shardwright::bindings {
namespace {

using namespace py::literals;

// Makes a Python function, which may be None, callable from a thread without the interpreter's
// lock. The function must outlive the result.
template <typename Result, typename... Arguments>
std::function<Result(const Arguments&...)> as_callback(py::handle function) {
  if (function.is_none()) return nullptr;
  return [function](const Arguments&... arguments) {
    const py::gil_scoped_acquire lock;
    return function(arguments...).template cast<Result>();
  };
}

// `forward` takes an action, tensors and a note. It returns tensors, a note, and the loss's weight,
// alone or with its divisor.
std::function<Executor::Forward(const Action&, StageMessage)> as_forward(py::handle forward) {
  using Weights = std::pair<at::Tensor, at::Tensor>;
  using Returned = std::tuple<std::vector<at::Tensor>, std::string, py::object>;
  return [forward](const Action& action, StageMessage input) {
    const py::gil_scoped_acquire lock;
    auto [tensors, note, weight] =
        forward(Action(action), std::move(input.tensors), py::bytes(input.note)).cast<Returned>();
    Weights weights;
    if (py::isinstance<py::tuple>(weight)) {
      weights = weight.cast<Weights>();
    } else if (!weight.is_none()) {
      weights.first = weight.cast<at::Tensor>();
    }
    return Executor::Forward{
        {.tensors = std::move(tensors), .note = std::move(note)}, weights.first, weights.second};
  };
}

// A backward pass that raised has left its error set. The executor holds a copy.
void clear_python_error() {
  const py::gil_scoped_acquire lock;
  PyErr_Clear();
}

using MicroBatchTuple = std::tuple<int64_t, int64_t, bool>;
// The estimated weight, the gradients' factor, whether this rank counts, and the ranks that sum.
using LossTuple = std::tuple<std::optional<at::Tensor>, double, bool, std::vector<int>>;

Executor::Result run_step(Executor& executor, const std::shared_ptr<RankOrder>& order,
                          py::handle forward, std::optional<std::vector<int>> lockstep_ranks,
                          std::optional<Executor::Opening> opening,
                          const std::vector<MicroBatchTuple>& micro_batches, py::handle owner,
                          std::shared_ptr<GradientSync> sync, bool replicas_run_apart,
                          const std::optional<LossTuple>& loss, py::handle closing_flags,
                          size_t closing_flag_count, py::handle sum_tied_gradients,
                          py::handle hand_over_gradients) {
  Executor::Step step{
      .order = order,
      .forward = as_forward(forward),
      .lockstep_ranks = std::move(lockstep_ranks),
      .note_error = clear_python_error,
      .opening = std::move(opening),
      .owner = owner.ptr(),
      .sync = std::move(sync),
      .replicas_run_apart = replicas_run_apart,
      .closing_flags = as_callback<Flags, at::Tensor>(closing_flags),
      .closing_flag_count = closing_flag_count,
      .sum_tied_gradients = as_callback<void, Flags>(sum_tied_gradients),
      .hand_over_gradients = as_callback<void, std::optional<Action>>(hand_over_gradients)};
  for (const auto& [begin, end, is_filler] : micro_batches)
    step.micro_batches.push_back({{begin, end}, is_filler});
  if (loss) {
    const auto& [estimate, factor, is_counted, ranks] = *loss;
    step.loss = {estimate.value_or(at::Tensor()), factor, is_counted};
    step.loss_ranks = ranks;
  }
  try {
    const py::gil_scoped_release unlocked;
    return executor.run(step);
  } catch (python_error& error) {
    error.restore();
    throw py::error_already_set();
  }
}

void bind_batch_digest(py::module_& module) {
  py::register_local_exception<BatchesDiffer>(module, "BatchesDifferError", PyExc_ValueError);
  py::class_<BatchDigest, std::shared_ptr<BatchDigest>>(module, "BatchDigest")
      .def(py::init([](const DeviceMesh& job, const std::string& outline,
                       const std::vector<at::Tensor>& tensors) {
        const py::gil_scoped_release unlocked;
        return std::make_shared<BatchDigest>(job, outline, tensors);
      }))
      .def("is_ready", &BatchDigest::is_ready)
      .def("wait", &BatchDigest::wait, Unlocked())
      .def("differs_between_ranks", &BatchDigest::differs_between_ranks, Unlocked());
}

void bind_executor(py::module_& module) {
  py::class_<RankOrder, std::shared_ptr<RankOrder>>(module, "RankOrder")
      .def(py::init([](const Schedule& schedule, const StageCosts& costs, int place) {
        return RankOrder{schedule, order_transfers(schedule, costs).at(place)};
      }))
      .def_readonly("schedule", &RankOrder::schedule);
  module.def("single_stage_schedule", single_stage_schedule);
  py::class_<Executor::Opening>(module, "Opening")
      .def_readonly("seed", &Executor::Opening::seed)
      .def_readonly("micro_batch_count", &Executor::Opening::micro_batch_count)
      .def_readonly("rows", &Executor::Opening::rows)
      .def_readonly("labels", &Executor::Opening::labels)
      .def_readonly("rows_before", &Executor::Opening::rows_before);
  py::class_<Executor::Result>(module, "StepResult")
      .def_readonly("loss", &Executor::Result::loss)
      .def_readonly("expert_loads", &Executor::Result::expert_loads);
  py::class_<Executor>(module, "Executor")
      .def(py::init([](const DeviceMesh& own_mesh, std::vector<int> ranks,
                       std::vector<int> rank_of_stage, PipelineTransport transport,
                       std::vector<int> step_ranks) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Executor>(Executor::Setup{&own_mesh, std::move(ranks),
                                                          std::move(rank_of_stage), transport,
                                                          std::move(step_ranks)});
      }))
      .def(
          "open",
          [](Executor& self, int64_t seed, int64_t count, int64_t rows, int64_t labels,
             std::optional<int64_t> path_key, GradientSync* sync,
             std::shared_ptr<BatchDigest> batch, std::optional<std::string> refusal,
             int64_t method_key) {
            return self.open({seed, count, rows, labels, path_key, std::move(batch),
                              std::move(refusal), method_key},
                             sync);
          },
          "seed"_a, "micro_batch_count"_a = 1, "rows"_a = 0, "labels"_a = 0,
          "path_key"_a = py::none(), "sync"_a = py::none(), "batch"_a = py::none(),
          "refusal"_a = py::none(), "method_key"_a = 0, Unlocked())
      .def("run", run_step, "order"_a, "forward"_a, "lockstep_ranks"_a, "opening"_a = py::none(),
           "micro_batches"_a = py::tuple(), "owner"_a = py::none(), "sync"_a = py::none(),
           "replicas_run_apart"_a = false, "loss"_a = py::none(), "closing_flags"_a = py::none(),
           "closing_flag_count"_a = 0, "sum_tied_gradients"_a = py::none(),
           "hand_over_gradients"_a = py::none())
      .def("has_failed_together", &Executor::has_failed_together)
      .def("measured", &Executor::measured);
}

void bind_step_context(py::module_& module) {
  module.def("step_owner", []() -> py::object {
    const StepContext* step = StepContext::current();
    if (step == nullptr || step->owner == nullptr) return py::none();
    return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(step->owner));
  });
  bind_scope<StepContext::Scope>(module, "OutsideStep").def(py::init([] {
    return std::make_unique<Scope<StepContext::Scope>>(std::make_shared<StepContext>());
  }));
  module.def("running_stage", [](const DeviceMesh& mesh) -> std::optional<int> {
    const StepContext* step = StepContext::current();
    if (step == nullptr || step->mesh != &mesh || step->stage < 0) return std::nullopt;
    return step->stage;
  });
  const auto randomness = []() -> MicroBatchRandomness& {
    const StepContext* step = StepContext::current();
    TORCH_CHECK(step != nullptr && step->randomness != nullptr, "no micro-batch is running");
    return *step->randomness;
  };
  module.def("random_key_count", [=] { return randomness().key_count; });
  module.def("set_random_key_count", [=](uint64_t count) { randomness().key_count = count; });
}

// Makes a tensor with a shape and a type, which stands for one of another stage.
at::Tensor make_shape_only(const DeviceMesh& mesh, const Shape& shape, const Shape& strides,
                           at::ScalarType type) {
  return wrap_replicated(at::empty_strided(shape, strides, at::dtype(type).device(at::kMeta)), mesh,
                         mesh.device());
}

}  // namespace

void bind_step(py::module_& module) {
  py::enum_<PipelineTransport>(module, "PipelineTransport")
      .value("plain", PipelineTransport::kPlain)
      .value("batched", PipelineTransport::kBatched)
      .value("edges", PipelineTransport::kEdges);
  py::class_<GradientSync, std::shared_ptr<GradientSync>>(module, "GradientSync")
      .def("foreign_leaves", &GradientSync::foreign_leaves, Unlocked())
      .def("parameters_with_gradients", &GradientSync::parameters_with_gradients);
  bind_batch_digest(module);
  bind_executor(module);
  bind_step_context(module);
  bind_scope<HostMemoryMeter>(module, "HostMemoryMeter")
      .def(py::init<>())
      .def_static("take_peak", HostMemoryMeter::take_peak);
  module.def("check_pipeline_ranks", check_pipeline_ranks);
  module.def("make_shape_only", make_shape_only);
  module.def("is_shape_only", [](const at::Tensor& tensor) {
    const DistributedImpl* impl = distributed_impl(tensor);
    return impl != nullptr && impl->is_shape_only();
  });
}

}  // namespace shardwright::bindings
