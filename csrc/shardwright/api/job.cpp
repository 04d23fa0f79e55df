#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardwright/api/internals.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/rendezvous.h"
#include "shardwright/runtime/dispatch/dispatch.h"

namespace shardwright::api {
namespace {

using std::chrono::milliseconds;
using StoreRef = c10::intrusive_ptr<c10d::Store>;

std::string variable(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  if ((value == nullptr || *value == '\0') && otherwise == nullptr)
    fail(name, " is not set; start the program with torchrun --no-python");
  return value != nullptr && *value != '\0' ? value : otherwise;
}

template <typename Number>
Number number_in(const char* name, const char* otherwise, Number least) {
  std::istringstream text(variable(name, otherwise));
  Number number{};
  if (!(text >> number) || !text.eof() || number < least || number > INT32_MAX)
    fail(name, " must be a number of at least ", least, ", not '", text.str(), "'");
  return number;
}

bool is_second_choice(const char* name, const char* first, const char* second) {
  const std::string value = variable(name, first);
  if (value != first && value != second)
    fail(name, " must be ", first, " or ", second, ", not '", value, "'");
  return value == second;
}

StoreRef connect_to_store(const Communicator::Job& job) {
  c10d::TCPStoreOptions options;
  options.port = number_in("MASTER_PORT", nullptr, 1);
  options.isServer = job.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE", "") != "True";
  options.waitWorkers = false;
  options.timeout = job.timeout;
  const auto store = c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR", nullptr), options);
  return c10::make_intrusive<c10d::PrefixStore>(
      agree_on_prefix(*store, job.rank, job.rank_count, job.timeout), store);
}

}  // namespace

Job::Job() : Job(c10::kCPU, nullptr) {}

Job::Job(c10::Device device, BackendFactory factory) : device_(device) {
  if (!device.is_cpu() && !factory) fail("a job on ", device, " needs a factory of backends");
  Communicator::Job job{.rank = number_in("RANK", "0", 0),
                        .rank_count = number_in("WORLD_SIZE", "1", 1)};
  if (job.rank >= job.rank_count) fail("RANK is ", job.rank, ", but WORLD_SIZE ", job.rank_count);
  const int host_count = number_in("GROUP_WORLD_SIZE", "1", 1);
  job.network = network_of_hosts((job.rank_count + host_count - 1) / host_count);
  job.timeout = milliseconds(std::llround(1000 * number_in("SHARDWRIGHT_TIMEOUT", "1800", 1e-3)));
  job.shares_memory = !is_second_choice("SHARDWRIGHT_TRANSPORT", "auto", "c10d");
  set_checking(is_second_choice("SHARDWRIGHT_CHECK", "0", "1"));
  const bool is_on_one_host = number_in("LOCAL_WORLD_SIZE", "1", 1) == job.rank_count;
  const StoreRef store = job.rank_count > 1 ? connect_to_store(job) : nullptr;
  if (store)
    job.status_board = std::make_shared<StatusBoard>(job.rank, job.rank_count, store->clone());

  const auto make_group = [=, factory = std::move(factory)](const std::vector<int>& ranks,
                                                            bool on_host) {
    const StoreRef own = c10::make_intrusive<c10d::PrefixStore>(
        concatenate(hash_bytes(0, bracketed(ranks)), on_host ? " on host" : ""), store);
    const int rank = static_cast<int>(std::ranges::find(ranks, job.rank) - ranks.begin());
    const int size = static_cast<int>(ranks.size());
    using Kind = c10d::ProcessGroup::BackendType;
    const bool is_gloo = on_host || !factory;
    auto group = c10::make_intrusive<c10d::ProcessGroup>(own, rank, size);
    group->setBackend(on_host ? c10::kCPU : device.type(), is_gloo ? Kind::GLOO : Kind::CUSTOM,
                      is_gloo ? make_gloo(own, rank, size, job.timeout, is_on_one_host)
                              : factory(own, rank, size, job.timeout));
    group->setDefaultBackend(is_gloo ? Kind::GLOO : Kind::CUSTOM);
    return group;
  };
  communicator_ = std::make_shared<Communicator>(job, make_group);
  install_dispatch();
}

Job::~Job() {
  if (std::uncaught_exceptions() > 0) communicator_->monitor().post_exit("ended with an exception");
  communicator_->close();
}

int Job::rank() const { return communicator_->rank(); }
int Job::size() const { return communicator_->rank_count(); }

Mesh::Mesh(const Job& job, const std::vector<int>& shape, const std::vector<std::string>& names) {
  int64_t product = 1;
  for (const int size : shape) product = std::min<int64_t>(product * std::max(size, 0), INT32_MAX);
  if (product != job.size())
    fail("a mesh of shape ", bracketed(shape), " does not have the job's ", job.size(), " ranks");
  const shardwright::Mesh grid(shape, shardwright::Mesh::of_shape(shape).ranks(), names);
  mesh_ = &DeviceMesh::get(Internals::of(job), grid, job.device());
  const PurposeScope purpose({"a mesh"});
  for (int axis = 0; axis < grid.axis_count(); ++axis) mesh_->group_along({grid.whole_axis(axis)});
}

Mesh Mesh::operator[](const std::string& axis) const {
  return Mesh(mesh_->sub_mesh({mesh_->grid().axis_named(axis)}));
}

int Mesh::size() const { return mesh_->grid().size(); }
int Mesh::index() const { return mesh_->grid().index_of(mesh_->rank()).value_or(0); }

const DeviceMesh& line_of(const Mesh& mesh, const char* use) {
  const DeviceMesh& own = Internals::of(mesh);
  if (own.grid().axis_count() != 1)
    fail(use, " takes a mesh of one axis, such as mesh[\"name\"], not the ", to_string(own.grid()));
  return own;
}

}  // namespace shardwright::api
