// Balancing, packing and moving samples, and attention within their documents.

#include "shardwright/core/balance/balance.h"

#include <pybind11/numpy.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/balance/bins.h"
#include "shardwright/core/balance/shuffle.h"
#include "shardwright/runtime/data/document_attention.h"
#include "shardwright/runtime/data/sample_exchange.h"

namespace shardwright::bindings {
namespace {

void bind_balancer(py::module_& module) {
  module.def(
      "balance_samples",
      [](std::vector<double> costs, int rank_count, std::vector<int> homes, Shape bytes,
         double tolerance, double min_gain) {
        return balance_samples({std::move(costs), std::move(homes), std::move(bytes)}, rank_count,
                               {tolerance, min_gain});
      },
      Unlocked());
  py::class_<BinBudget>(module, "BinBudget").def(py::init<std::string, int64_t, Shape>());
  module.def("pack_into_bins", pack_into_bins, Unlocked());
  module.def("shuffled_indices", py::vectorize(shuffled_index));
}

void bind_sample_exchange(py::module_& module) {
  module.def("encoded_size", encoded_size);
  py::class_<SampleExchange>(module, "SampleExchange")
      .def(py::init<std::shared_ptr<Communicator>, const std::vector<int>&,
                    const c10::intrusive_ptr<c10d::ProcessGroup>&, c10::Device>())
      .def("deliver", &SampleExchange::deliver, Unlocked())
      .def("close", &SampleExchange::close);
}

}  // namespace

void bind_balance(py::module_& module) {
  bind_balancer(module);
  bind_sample_exchange(module);
  py::class_<PackedDocuments>(module, "PackedDocuments")
      .def(py::init<Shape, std::vector<std::optional<at::Tensor>>, std::optional<int64_t>,
                    c10::Device>())
      .def(
          "attend",
          [](const PackedDocuments& self, const at::Tensor& query, const at::Tensor& key,
             const at::Tensor& value, double dropout, std::optional<double> scale) {
            return self.attend({query, key, value}, dropout, scale);
          },
          Unlocked());
}

}  // namespace shardwright::bindings
