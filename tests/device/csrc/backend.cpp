// A c10d backend with NCCL's rules. Each group has a stream, on which its calls block one after
// another. They match by order alone, and a peer that has died is a peer that never answers.

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/hash.h>

#include <future>
#include <iostream>
#include <map>
#include <thread>

#include "memory.h"
#include "plug_in.h"

namespace simulator {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkRef = c10::intrusive_ptr<c10d::Work>;
using Wire = c10d::Backend;

// Ranks have come to calls that do not match. NCCL would hang, or mix their data up.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

at::Tensor bytes_of(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), {static_cast<int64_t>(tensor.nbytes())}, at::kByte);
}

// Like NCCL's, it keeps its tensors from being freed, but not their storage from being emptied.
class Work final : public c10d::Work {
 public:
  Work(Mark end, Tensors tensors) : end_(std::move(end)), tensors_(std::move(tensors)) {}
  ~Work() override {
    for (const at::Tensor& tensor : tensors_)
      record_stream(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks(),
                    *end_.stream);
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  bool isCompleted() override { return Stream::is_reached(end_); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (omission() == Omission::kWaitsForCollectives) return true;
    Stream::current(end_.stream->handle().device()).wait_for(end_);
    tensors_.clear();
    return true;
  }

 private:
  Mark end_;
  Tensors tensors_;
};

struct Transfer {
  bool sends = false;
  int peer = 0;
  at::Tensor tensor;
  int wire_tag = 0;
};

// All at once, as in a group of NCCL's. A send ends only when its receive has begun.
void carry_out(Wire& wire, const std::vector<Transfer>& transfers) {
  std::vector<WorkRef> works;
  std::vector<Tensors> buffers;
  for (const auto& [sends, peer, tensor, tag] : transfers) {
    if (tensor.numel() == 0) continue;
    Tensors& data = buffers.emplace_back(Tensors{bytes_of(tensor)});
    works.push_back(sends ? wire.send(data, peer, tag) : wire.recv(data, peer, tag));
  }
  for (const WorkRef& work : works) work->wait();
}

Tensors gather_from_all(Wire& wire, const at::Tensor& own) {
  std::vector<Tensors> gathered(1);
  for (int rank = 0; rank < wire.getSize(); ++rank) gathered[0].push_back(at::empty_like(own));
  Tensors inputs{own};
  wire.allgather(gathered, inputs)->wait();
  return gathered[0];
}

void expect_same_call(Wire& wire, const std::string& call, c10::DeviceIndex device) {
  const at::Tensor own = at::tensor(
      {static_cast<int64_t>(std::hash<std::string>()(call)), static_cast<int64_t>(device)});
  const Tensors all = gather_from_all(wire, own);
  for (int rank = 0; rank < wire.getSize(); ++rank) {
    if (!all[rank][0].equal(own[0]))
      throw Mismatch(c10::str(call, " has met another collective on member ", rank));
    if (rank != wire.getRank() && all[rank][1].equal(own[1]))
      throw Mismatch(c10::str("member ", rank, " of a group is on this rank's device too"));
  }
}

at::Tensor reduced(Wire& wire, const at::Tensor& own, const c10d::ReduceOp& operation) {
  Tensors total{own.clone()};
  wire.allreduce(total, {.reduceOp = operation})->wait();
  return total[0];
}

class Backend final : public c10d::Backend {
 public:
  Backend(c10::intrusive_ptr<Wire> wire, std::chrono::milliseconds timeout)
      : c10d::Backend(wire->getRank(), wire->getSize()),
        // Gloo's destructor would wait for a call that hangs.
        wire_(*wire.release()),
        timeout_(timeout) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d declares it so.
  const std::string getBackendName() const override { return "simccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), timeout_);
  }
  bool supportsCoalescing() const override { return true; }

  WorkRef allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    expect_reducible(tensors.at(0));
    return collective("all_reduce", tensors[0], tensors[0],
                      [operation = options.reduceOp](Wire& wire, auto& input, auto& output) {
                        output.copy_(reduced(wire, input, operation));
                      });
  }

  WorkRef broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(c10::str("broadcast from ", options.rootRank), tensors.at(0), tensors[0],
                      [root = options.rootRank](Wire& wire, auto& /*input*/, auto& output) {
                        Tensors data{bytes_of(output)};
                        wire.broadcast(data, {.rootRank = root})->wait();
                      });
  }

  WorkRef _allgather_base(at::Tensor& whole, at::Tensor& own,
                          const c10d::AllgatherOptions& /*options*/) override {
    expect_even(whole, own);
    return collective("all_gather", own, whole, [](Wire& wire, auto& input, auto& output) {
      bytes_of(output).copy_(at::cat(gather_from_all(wire, bytes_of(input))));
    });
  }

  WorkRef _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override {
    expect_even(whole, own);
    expect_reducible(whole);
    return collective("reduce_scatter", whole, own,
                      [operation = options.reduceOp](Wire& wire, auto& input, auto& output) {
                        const at::Tensor total = reduced(wire, input, operation);
                        output.view(-1).copy_(total.view({wire.getSize(), -1})[wire.getRank()]);
                      });
  }

  WorkRef barrier(const c10d::BarrierOptions& /*options*/) override {
    Tensors token{at::zeros({1}, at::device(resolved(kType)))};
    WorkRef work = allreduce(token, {});
    host_wait(stream_->mark(), HostWait::kSynchronize);
    return work;
  }

  WorkRef send(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer({true, peer, tensors.at(0)});
  }
  WorkRef recv(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer({false, peer, tensors.at(0)});
  }
  void startCoalescing() override { batch_.emplace(); }
  WorkRef endCoalescing() override {
    const std::vector<Transfer> transfers =
        std::exchange(batch_, std::nullopt).value_or(std::vector<Transfer>());
    TORCH_CHECK(!transfers.empty(), "a batch of sends and receives must not be empty");
    TORCH_CHECK(has_run_collective_ || getSize() == 2,
                "a group's first batch of sends and receives needs every member");
    return start_transfers(transfers);
  }

  void abort() override { *is_aborted_ = true; }
  void shutdown() override {
    if (stream_ != nullptr) Stream::run_until(stream_->mark());
  }

 private:
  static void expect_reducible(const at::Tensor& tensor) {
    constexpr std::array kTypes{at::kFloat, at::kHalf, at::kBFloat16, at::kInt, at::kLong};
    TORCH_CHECK(std::ranges::count(kTypes, tensor.scalar_type()) > 0,
                "the simulated backend cannot reduce ", tensor.scalar_type());
  }

  void expect_even(const at::Tensor& whole, const at::Tensor& own) const {
    TORCH_CHECK(whole.dtype() == own.dtype() && whole.numel() == own.numel() * getSize(),
                "the simulated backend's collectives must be even");
  }

  // The group's stream, once it has waited for the caller's.
  Stream& stream_for(const Tensors& tensors) {
    TORCH_CHECK(!*is_aborted_, "the simulated backend has been aborted");
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.is_privateuseone() && tensor.is_contiguous(),
                  "the simulated backend takes only contiguous tensors on its device");
      if (stream_ == nullptr) stream_ = &Stream::create(tensor.device().index());
      TORCH_CHECK(tensor.device() == stream_->handle().device(), "the group is on another device");
    }
    stream_->wait_for(Stream::current(tensors[0].device()).mark());
    return *stream_;
  }

  WorkRef collective(const std::string& kind, const at::Tensor& input, const at::Tensor& output,
                     const std::function<void(Wire&, const at::Tensor&, const at::Tensor&)>& run) {
    const std::string call = c10::str(kind, " of ", input.numel(), " ", input.scalar_type());
    Launch launch(call, stream_for({input, output}));
    has_run_collective_ = true;
    return start(launch, {input, output},
                 [&wire = wire_, run, call, device = input.device().index(),
                  from = launch.use(input, Launch::Access::kRead),
                  to = launch.use(output, Launch::Access::kWrite)] {
                   expect_same_call(wire, call, device);
                   run(wire, from, to);
                 });
  }

  WorkRef transfer(Transfer one) {
    // A pair's nth send meets its nth receive. If their sizes differ, both hang.
    const size_t tag =
        c10::get_hash(transfer_counts_[{one.sends, one.peer}]++, one.tensor.nbytes());
    one.wire_tag = static_cast<int>(tag % INT32_MAX);
    if (!batch_) return start_transfers({one});
    batch_->push_back(one);
    return {};
  }

  WorkRef start_transfers(std::vector<Transfer> transfers) {
    Tensors tensors;
    for (const Transfer& one : transfers) tensors.push_back(one.tensor);
    Launch launch("a send or receive", stream_for(tensors));
    for (Transfer& one : transfers)
      one.tensor =
          launch.use(one.tensor, one.sends ? Launch::Access::kRead : Launch::Access::kWrite);
    return start(launch, tensors, [&wire = wire_, transfers] { carry_out(wire, transfers); });
  }

  // Returns when `call` has succeeded or the group is aborted. At the time-out it ends the process,
  // as NCCL's watchdog does.
  static void block_on(const std::function<void()>& call, const std::atomic<bool>& is_aborted,
                       std::chrono::milliseconds timeout) {
    const auto outcome = std::make_shared<std::promise<void>>();
    std::future<void> end = outcome->get_future();
    std::thread([call, outcome] {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      try {
        call();
      } catch (const Mismatch& error) {
        report_fault(error.what());
      } catch (const std::exception&) {
        return;
      }
      outcome->set_value();
    }).detach();
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (!is_aborted &&
           end.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::cerr << "simulated backend: a call has timed out\n";
      std::abort();
    }
  }

  WorkRef start(Launch& launch, Tensors tensors, std::function<void()> call) {
    launch.enqueue([call = std::move(call), is_aborted = is_aborted_, timeout = timeout_] {
      if (!*is_aborted) block_on(call, *is_aborted, timeout);
    });
    return c10::make_intrusive<Work>(stream_->mark(), std::move(tensors));
  }

  Wire& wire_;
  std::chrono::milliseconds timeout_;
  Stream* stream_ = nullptr;
  std::optional<std::vector<Transfer>> batch_;
  std::map<std::pair<bool, int>, size_t> transfer_counts_;
  bool has_run_collective_ = false;
  std::shared_ptr<std::atomic<bool>> is_aborted_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Backend> wire,
                                               std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(std::move(wire), timeout);
}

}  // namespace simulator
