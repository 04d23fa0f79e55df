// The job, its meshes, its agreements, and the record of collectives.

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/error.h"
#include "shardwright/core/voting/simulation.h"
#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/record.h"
#include "shardwright/runtime/comm/rendezvous.h"
#include "shardwright/runtime/comm/timing.h"
#include "shardwright/runtime/dispatch/dispatch.h"

namespace shardwright::bindings {
namespace {

std::shared_ptr<Communicator> make_communicator(
    int rank, int rank_count, int ranks_per_host, std::chrono::milliseconds timeout,
    const std::optional<c10::intrusive_ptr<c10d::Store>>& store, bool shares_memory,
    Communicator::GroupFactory factory) {
  const auto status_board =
      store ? std::make_shared<StatusBoard>(rank, rank_count, *store) : nullptr;
  return std::make_shared<Communicator>(
      Communicator::Job{rank, rank_count, network_of_hosts(ranks_per_host), timeout, status_board,
                        shares_memory},
      std::move(factory));
}

void connect(const DeviceMesh& mesh) {
  const PurposeScope purpose({"DeviceMesh"});
  for (int axis = 0; axis < mesh.grid().axis_count(); ++axis)
    mesh.group_along({mesh.grid().whole_axis(axis)});
}

void bind_agreement(py::module_& module) {
  py::class_<Vote>(module, "Vote")
      .def(py::init<std::vector<uint8_t>, Shape, Shape, std::string, std::optional<std::string>,
                    std::vector<std::string>, std::vector<std::optional<int64_t>>>());
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("flags", &Outcome::flags)
      .def_readonly("sums", &Outcome::sums)
      .def_readonly("sums_before", &Outcome::sums_before)
      .def_readonly("maxima", &Outcome::maxima)
      .def_readonly("differs", &Outcome::differs)
      .def_property_readonly("text", [](const Outcome& self) { return py::bytes(self.text); })
      .def_readonly("failure", &Outcome::failure)
      .def_readonly("failed_rank", &Outcome::failed_rank)
      .def_readonly("failure_count", &Outcome::failure_count)
      .def_property_readonly("gathered", [](const Outcome& self) {
        return std::vector<py::bytes>(self.gathered.begin(), self.gathered.end());
      });
  module.def(
      "agree",
      [](Communicator& job, const Mesh& grid, Vote vote, std::string_view use) {
        return agree(job, grid.ranks(), std::move(vote), use);
      },
      Unlocked());
  module.def("agree", agree, Unlocked());
  module.def("agreement_count", agreement_count);
  py::class_<AgreementLoad>(module, "AgreementLoad")
      .def_readonly("bytes", &AgreementLoad::bytes)
      .def_readonly("messages", &AgreementLoad::messages)
      .def_readonly("cpu_seconds", &AgreementLoad::cpu_seconds);
  module.def("simulate_agreement", [](std::vector<Vote> votes, int ranks_per_host, int watched) {
    if (ranks_per_host < 1) fail("a host cannot have ", ranks_per_host, " ranks");
    Outcome kept;
    std::vector loads =
        simulate_agreement(std::move(votes), ranks_per_host, [&](int rank, Outcome outcome) {
          if (rank == watched) kept = std::move(outcome);
        });
    return std::pair(std::move(kept), std::move(loads));
  });
}

void bind_mesh(py::module_& module) {
  py::class_<DeviceMesh, std::unique_ptr<DeviceMesh, py::nodelete>>(module, "Mesh")
      .def("__deepcopy__", [](const py::object& self, const py::handle& /*memo*/) { return self; })
      .def_static(
          "get",
          [](const std::shared_ptr<Communicator>& communicator, const Mesh& grid,
             c10::Device device) {
            install_dispatch();
            return &DeviceMesh::get(communicator, grid, device);
          },
          kBorrowed)
      .def_property_readonly("communicator", &DeviceMesh::communicator)
      .def_property_readonly("grid", &DeviceMesh::grid)
      .def_property_readonly("device", &DeviceMesh::device)
      .def_property_readonly("rank", &DeviceMesh::rank)
      .def_property_readonly("is_member", &DeviceMesh::is_member)
      .def_property_readonly("coordinate", &DeviceMesh::coordinate)
      .def("connect", connect, Unlocked())
      .def("same_as",
           [](const DeviceMesh& mesh, const DeviceMesh& other) {
             return mesh.communicator() == other.communicator() && mesh.grid() == other.grid() &&
                    mesh.device() == other.device();
           })
      .def_property_readonly("root", &DeviceMesh::root, kBorrowed)
      .def_property_readonly("root_axes", &DeviceMesh::root_axes)
      .def("as_stage_of", &DeviceMesh::as_stage_of, kBorrowed)
      .def(
          "with_context",
          [](const DeviceMesh& mesh, int size, int head_ways) {
            return &mesh.with_context({size, head_ways});
          },
          kBorrowed)
      .def_property_readonly("context_size",
                             [](const DeviceMesh& mesh) { return mesh.context().size; })
      .def(
          "shares_memory",
          [](const DeviceMesh& mesh) {
            return mesh.group_along(mesh.grid().all_axes()).shares_memory();
          },
          Unlocked())
      .def(
          "sum_in_place",
          [](const DeviceMesh& mesh, const at::Tensor& tensor) {
            TORCH_CHECK(tensor.is_contiguous(), "only contiguous tensors can be summed in place");
            mesh.group_along(mesh.grid().all_axes()).sum(tensor);
          },
          Unlocked())
      .def("sub_mesh", &DeviceMesh::sub_mesh, kBorrowed)
      .def(
          "all_gather",
          [](const DeviceMesh& mesh, const at::Tensor& tensor) {
            return mesh.group_along(mesh.grid().all_axes())
                .all_gather(tensor.to(mesh.device()).contiguous());
          },
          Unlocked())
      .def(
          "broadcast",
          [](const DeviceMesh& mesh, const at::Tensor& tensor) {
            at::Tensor shared = tensor.to(mesh.device()).clone(at::MemoryFormat::Contiguous);
            mesh.group_along(mesh.grid().all_axes()).broadcast(shared);
            return shared;
          },
          Unlocked());
}

}  // namespace

void bind_job(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def(py::init(&make_communicator))
      .def_static("rehearsing",
                  [](int rank, int rank_count, int ranks_per_host) {
                    return std::make_shared<Communicator>(
                        Communicator::Job{.rank = rank,
                                          .rank_count = rank_count,
                                          .network = network_of_hosts(ranks_per_host),
                                          .timeout = std::chrono::hours(1),
                                          .is_rehearsal = true},
                        nullptr);
                  })
      .def_property_readonly("is_rehearsal", &Communicator::is_rehearsal)
      .def("set_lingering",
           [](const Communicator& self, std::chrono::milliseconds time) {
             self.monitor().set_lingering(time);
           })
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("rank_count", &Communicator::rank_count)
      .def(
          "post_exit",
          [](const Communicator& self, const std::string& reason) {
            self.monitor().post_exit(reason);
          },
          Unlocked())
      .def("has_failed", [](const Communicator& self) { return self.monitor().has_ended(); })
      .def("abort", &Communicator::abort, Unlocked())
      .def(
          "join_host_group",
          [](Communicator& self, const std::vector<int>& ranks) { self.tree(ranks); }, Unlocked())
      .def(
          "end_job_unless_all_fail",
          [](Communicator& self, const std::vector<int>& ranks, const std::string& reason) {
            const bool have_all = self.fails_together(&self.tree(ranks), reason);
            if (!have_all) self.abort();
            return have_all;
          },
          Unlocked())
      .def("set_concurrency",
           [](Communicator& self, const std::string& mode) {
             self.limiter().set_concurrency(mode == "no_group_parallel" ? Concurrency::kOneGroup
                                            : mode == "same_server_group_parallel"
                                                ? Concurrency::kWithinHost
                                                : Concurrency::kAllGroups);
           })
      .def("set_all_to_all", &Communicator::set_all_to_all)
      .def("most_groups_in_flight", [](Communicator& self) { return self.limiter().take_peak(); })
      .def("close", &Communicator::close);
  module.def(
      "agree_on_prefix",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int rank_count,
         std::chrono::milliseconds timeout) {
        return agree_on_prefix(*store, rank, rank_count, timeout);
      },
      Unlocked());
  module.def("set_checking", set_checking);
  module.def("is_checking", is_checking);
  bind_agreement(module);
  bind_mesh(module);
  bind_scope<WaitLedger>(module, "WaitLedger")
      .def(py::init<c10::Device>())
      .def("seconds", [](Scope<WaitLedger>& self) {
        const WaitLedger::Seconds seconds = self.get().seconds();
        return std::pair(seconds.communication, seconds.bubbles);
      });
  bind_scope<CollectiveListener>(module, "CollectiveListener")
      .def(py::init([](const py::function& append) {
        const auto call =
            append.cast<std::function<void(std::string, std::vector<int>, int64_t)>>();
        return Scope<CollectiveListener>([call](const CollectiveRecord& record) {
          call(record.kind, record.ranks, record.bytes);
        });
      }));
}

}  // namespace shardwright::bindings
