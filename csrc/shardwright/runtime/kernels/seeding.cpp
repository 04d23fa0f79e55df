#include "shardwright/runtime/kernels/seeding.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/kernels/random.h"

namespace shardwright {
namespace {

// The upper half of a marked seed is this plus the kind. The CPU generator reads only the lower.
constexpr uint64_t kSeedMark = 0x53575230;
constexpr unsigned kHalfSeed = 32;

std::atomic<const DeviceMesh*> mesh_of_plain_draws = nullptr;
thread_local bool draws_plain = false;

bool is_seeded_by_us() {
  const Seeding seeding = current_seeding();
  if (seeding != Seeding::kMicroBatch) return seeding == Seeding::kWhole;
  const StepContext* step = StepContext::current();
  return step != nullptr ? step->randomness != nullptr : plain_call_randomness() != nullptr;
}

bool is_ordinary_draw(const c10::IValue& argument) {
  if (argument.isGenerator()) return false;
  if (!holds_tensor(argument)) return true;
  const at::Tensor& tensor = argument.toTensor();
  return distributed_impl(tensor) == nullptr && !tensor.is_meta() && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && tensor.numel() > 0;
}

void draw_on_plain(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const auto count = static_cast<ptrdiff_t>(handle.schema().arguments().size());
  const std::span arguments(stack->end() - count, stack->end());
  if (draws_plain || !is_seeded_by_us() || !std::ranges::all_of(arguments, is_ordinary_draw)) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                    c10::DispatchKey::BackendSelect);
    handle.redispatchBoxed(keys & below, stack);
    return;
  }
  // One distributed operand is enough, and an operator that writes returns its own.
  c10::IValue& first = *std::ranges::find_if(arguments, holds_tensor);
  const at::Tensor plain = first.toTensor();
  const at::Tensor wrapped = wrap_replicated(plain.detach(), *mesh_of_plain_draws, plain.device());
  first = wrapped;
  draws_plain = true;
  const auto finish = c10::make_scope_exit([] { draws_plain = false; });
  dispatch(handle, stack);
  for (c10::IValue& result : std::span(*stack).last(handle.schema().returns().size())) {
    if (!holds_tensor(result)) continue;
    if (const DistributedImpl* impl = distributed_impl(result.toTensor()))
      result = result.toTensor().is_same(wrapped) ? plain : at::Tensor(impl->local());
  }
}

// Factories and composites come down to these. Attention kernels place the generator themselves.
bool is_basic_draw(const c10::OperatorHandle& handle) {
  const auto& arguments = handle.schema().arguments();
  const auto is_generator = [](const c10::Argument& argument) {
    return argument.name() == "generator";
  };
  return !aten_name(handle).empty() && handle.hasTag(at::Tag::nondeterministic_seeded) &&
         (std::ranges::any_of(arguments, is_generator) || aten_name(handle) == "native_dropout") &&
         std::ranges::any_of(arguments, takes_tensors) &&
         handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !handle.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
}

void catch_plain_draws() {
  // Kernels stay registered for the life of the process.
  static auto* const library = new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto handle = dispatcher.findSchema(name); handle && is_basic_draw(*handle)) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<draw_on_plain>());
    }
  }
}

}  // namespace

uint64_t marked_seed(uint64_t seed, Seeding seeding) {
  return (kSeedMark + static_cast<uint64_t>(seeding)) << kHalfSeed | scramble(seed) >> kHalfSeed;
}

Seeding current_seeding() {
  const uint64_t mark = at::detail::getDefaultCPUGenerator().current_seed() >> kHalfSeed;
  for (const Seeding seeding : {Seeding::kMicroBatch, Seeding::kWhole}) {
    if (mark == kSeedMark + static_cast<uint64_t>(seeding)) return seeding;
  }
  return Seeding::kUsers;
}

void key_plain_draws(const DeviceMesh& own_mesh) {
  install_dispatch();
  if (mesh_of_plain_draws.exchange(&own_mesh) == nullptr) catch_plain_draws();
}

bool is_drawing_plain() { return draws_plain; }

}  // namespace shardwright
