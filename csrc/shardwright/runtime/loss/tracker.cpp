#include "shardwright/runtime/loss/tracker.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {
namespace {

using c10::DispatchKey;

thread_local LossTracker* current_tracker = nullptr;

const void* memory_key(const at::Tensor& tensor) {
  const DistributedImpl* impl = distributed_impl(tensor);
  const at::Tensor& local = impl != nullptr ? impl->local_so_far() : tensor;
  if (!local.has_storage()) return local.unsafeGetTensorImpl();
  return local.storage().unsafeGetStorageImpl();
}

bool contains(const Tensors& tensors, const at::Tensor& wanted) {
  return std::ranges::any_of(tensors, [&](const at::Tensor& own) { return own.is_same(wanted); });
}

bool is_tracked(const at::Tensor& tensor) { return tracked_impl(tensor) != nullptr; }

bool is_in_function_forward() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
         !c10::InferenceMode::is_enabled();
}

// Regions have rules of their own, and on distributed tensors they move less than their parts.
bool is_decomposed(const OperatorCall& call) {
  return call.info().handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !is_region_operator(call.info().name);
}

c10::impl::LocalDispatchKeySet keys_with_tracking(bool is_on) {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = is_on ? keys.included_.add(kTrackedKey) : keys.included_.remove(kTrackedKey);
  keys.excluded_ = keys.excluded_.remove(kTrackedKey);
  return keys;
}

// Hashes the numbers that meet tracked tensors, as far as they lie on the host.
uint64_t digest_of_constants(const OperatorCall& call) {
  constexpr size_t kMostBytes = 256;
  uint64_t digest = 0;
  const std::vector<c10::Argument>& declared = call.info().handle.schema().arguments();
  for (size_t index = 0; index < declared.size(); ++index) {
    const c10::IValue& value = call.arguments()[index];
    if (is_scalar_argument(declared[index]) && (value.isDouble() || value.isInt()))
      digest = mix_hash(digest, std::hash<double>()(value.toScalar().toDouble()));
  }
  for (size_t index = call.info().writes ? 1 : 0; index < call.operands().size(); ++index) {
    const at::Tensor& operand = call.operands()[index];
    if (is_tracked(operand) || !operand.is_cpu() || operand.requires_grad() ||
        !operand.has_storage() || !operand.is_contiguous() || operand.numel() == 0) {
      continue;
    }
    const std::string_view bytes(static_cast<const char*>(operand.const_data_ptr()),
                                 std::min(operand.nbytes(), kMostBytes));
    digest = mix_hash(digest, std::hash<std::string_view>()(bytes));
  }
  return digest;
}

void install_fallback() {
  static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "_", kTrackedKey, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&LossTracker::dispatch>());
    return made;
  }();
  static_cast<void>(library);
}

}  // namespace

bool share_memory(const at::Tensor& first, const at::Tensor& second) {
  return memory_key(first) == memory_key(second);
}

LossTracker::Scope::Scope(LossTracker* tracker)
    : previous_(std::exchange(current_tracker, tracker)),
      keys_(keys_with_tracking(tracker != nullptr)) {}

LossTracker::Scope::~Scope() { current_tracker = previous_; }

LossTracker::LossTracker(const Shape& counts, int own, int64_t whole_limit)
    : rows_(RowOwners::consecutive(counts)),
      own_(own),
      whole_limit_(whole_limit),
      share_(static_cast<double>(counts.at(own)) / static_cast<double>(rows_.size())),
      body_begin_(at::sequence_number::peek()) {
  install_fallback();
}

void LossTracker::end_body(const Tensors& hidden, const Tensors& shared, bool allows_numbers) {
  body_end_ = at::sequence_number::peek();
  hidden_ = hidden;
  shared_ = shared;
  allows_numbers_ = allows_numbers;
}

void LossTracker::refuse(const std::string& reason) {
  if (!refusal_) refusal_ = reason;
  TORCH_CHECK(false, "the loss cannot be computed for one micro-batch at a time, because ", reason);
}

at::Tensor LossTracker::wrap(Tracked state, at::IntArrayRef sizes, at::IntArrayRef strides) const {
  const Shape usual = contiguous_strides(sizes.vec());
  const at::Tensor local = state.local;
  return at::detail::make_tensor<TrackedImpl>(std::move(state), use_, sizes,
                                              strides.empty() ? at::IntArrayRef(usual) : strides,
                                              local.dtype(), local.device());
}

at::Tensor LossTracker::track(const at::Tensor& local, int64_t dim, const at::Tensor& whole,
                              bool is_read_only) {
  const int64_t rows = rows_.count_of(own_);
  if (dim >= local.dim() || local.size(dim) % rows != 0)
    refuse("an output of the model has no entry for each row");
  Tracked state{.local = local, .dim = dim, .owners = rows_.expanded(1, local.size(dim) / rows)};
  if (whole.defined() && whole.numel() <= whole_limit_) state.whole = whole;
  std::weak_ptr<Tracked::Memory>& known = tracked_memory_[memory_key(local)];
  if (!known.expired()) state.memory = known.lock();
  known = state.memory;
  state.memory->is_read_only = state.memory->is_read_only || is_read_only;
  Shape sizes = local.sizes().vec();
  sizes[dim] = state.owners.size();
  return wrap(std::move(state), sizes);
}

at::Tensor LossTracker::local_of(const at::Tensor& tensor) const {
  if (const Tracked* state = state_of(tensor)) return state->local;
  const auto found = overwritten_.find(memory_key(tensor));
  return found != overwritten_.end() ? state_of(found->second.tracked)->local : at::Tensor();
}

at::Tensor LossTracker::own_rows(const at::Tensor& tensor) {
  const Scope untracked(nullptr);
  const at::Tensor own = checked(tensor);
  const auto rows =
      own.dim() > 0 && own.size(0) == rows_.size() ? entries_of(own, 0, rows_) : std::nullopt;
  if (!rows) refuse("it gives another model other rows than the batch's");
  return *rows;
}

void LossTracker::dispatch(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  LossTracker* const tracker = current_tracker;
  TORCH_CHECK(tracker != nullptr,
              "this tensor was made inside a loss, for one micro-batch, and has no value outside");
  const OperatorInfo& info = info_of(handle);
  const OperatorCall call(info, torch::jit::pop(*stack, info.argument_count));
  const c10::impl::ExcludeDispatchKeyGuard untracked(kTrackedKey);
  for (c10::IValue& result : tracker->run(call, keys)) stack->push_back(std::move(result));
}

// Returns the tensor that stands for an operand, and refuses one that the loss may not read.
at::Tensor LossTracker::checked(const at::Tensor& operand) {
  if (const TrackedImpl* impl = tracked_impl(operand)) {
    if (impl->use() != use_.get()) refuse("it keeps a tensor from one call to the next");
    if (operand.requires_grad() != impl->state.local.requires_grad() && !operand.is_inference())
      refuse("it changes what requires a gradient");
    return operand;
  }
  if (const auto found = overwritten_.find(memory_key(operand)); found != overwritten_.end()) {
    if (!found->second.plain.is_same(operand)) refuse("it writes rows into a view");
    return found->second.tracked;
  }
  const auto* node = operand.requires_grad() ? operand.grad_fn().get() : nullptr;
  const bool is_activation =
      contains(hidden_, operand) ||
      (node != nullptr && node->sequence_nr() >= body_begin_ && node->sequence_nr() < body_end_);
  if (is_activation && !contains(shared_, operand) && !(allows_numbers_ && operand.numel() == 1)) {
    needs_whole_pass_ = true;
    refuse("it reads an activation that the model does not return");
  }
  return operand;
}

void LossTracker::expect_writable(const at::Tensor& plain) {
  if (!made_here_.contains(memory_key(plain))) refuse("it writes to a tensor that outlives it");
}

torch::jit::Stack LossTracker::run_plain(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  for (size_t index = 0; call.info().writes && index < operands.size(); ++index) {
    const auto* alias =
        call.info().handle.schema().arguments()[call.argument_of(index)].alias_info();
    const bool is_training = call.has("training") && call.argument("training").toBool();
    if (call.info().writes_argument[call.argument_of(index)] && (alias != nullptr || is_training))
      expect_writable(operands[index]);
  }
  torch::jit::Stack results = call.arguments();
  call.info().handle.callBoxed(results);
  for (const c10::IValue& result : results) {
    if (!holds_tensor(result)) continue;
    const auto is_source = [&](const at::Tensor& own) {
      return share_memory(own, result.toTensor());
    };
    // `torch.tensor` makes its result out of sight, and then announces it.
    if (call.is({"lift_fresh"}) || std::ranges::none_of(operands, is_source))
      made_here_.insert(memory_key(result.toTensor()));
  }
  return results;
}

std::optional<torch::jit::Stack> LossTracker::run_on_whole(const OperatorCall& call) {
  Tensors wholes = call.operands();
  for (at::Tensor& operand : wholes) {
    const Tracked* state = state_of(operand);
    if (state == nullptr) continue;
    if (!state->has_whole()) return std::nullopt;
    operand = state->whole;
    if (call.info().kind != OperatorInfo::Kind::kView) continue;
    // The view is plain, and would not see a write to the rows, nor they one to it.
    state->memory->is_read_only = true;
    made_here_.erase(memory_key(operand));
  }
  if (call.is({"view", "_reshape_alias"})) wholes[0] = wholes[0].contiguous();
  if (call.info().writes && is_tracked(call.operands()[0])) {
    wholes[0] = wholes[0].clone();
    made_here_.insert(memory_key(wholes[0]));
  }
  return run_plain(call.on(wholes));
}

Tensors LossTracker::run_local(const OperatorCall& call, Tensors locals) const {
  if (call.info().writes && replaces_target_) {
    // A write without gradients leaves its target's history as it was.
    const at::AutoGradMode gradients(true);
    locals[0] = locals[0].clone();
  }
  return call.on(locals).run();
}

Tensors LossTracker::compute(const OperatorCall& call) {
  const auto has = [&](Kind kind) {
    return std::ranges::any_of(call.operands(),
                               [&](const at::Tensor& operand) { return is_kind(operand, kind); });
  };
  Results results;
  if (!has(Kind::kJoined) && !draws_random_numbers(call)) {
    results = has(Kind::kSum) ? pass_sums(call) : select_rows(call);
    if (!results && !has(Kind::kSum)) results = by_rule(call);
  }
  if (results) return *results;
  if (call.info().writes && !replaces_target_ && !is_kind(call.operands()[0], Kind::kJoined))
    refuse("it writes what joins rows into a view");
  if (const std::optional<torch::jit::Stack> whole = run_on_whole(call)) {
    if ((*whole)[0].isTensorList()) return (*whole)[0].toTensorVector();
    Tensors tensors;
    for (const c10::IValue& result : *whole) tensors.push_back(result.toTensor());
    return tensors;
  }
  return join(call);
}

// A target that has no views simply gets a new value, which may be of another kind. Otherwise the
// write must leave it of its kind.
void LossTracker::write(const OperatorCall& call) {
  const OperatorInfo& info = call.info();
  if (info.kind == OperatorInfo::Kind::kInPlaceView || info.returned_argument != std::vector{0} ||
      std::ranges::count(info.writes_argument, true) != 1) {
    refuse("it calls " + info.name);
  }
  const at::Tensor& target = call.operands()[0];
  TrackedImpl* const impl = tracked_impl(target);
  if (impl == nullptr) expect_writable(target);
  if (impl == nullptr && target.requires_grad() && !at::GradMode::is_enabled())
    refuse("it calls " + info.name);
  const bool is_alone = impl == nullptr || impl->state.memory.use_count() == 1;
  if (!is_alone && (impl->state.memory->is_read_only || impl->state.kind == Kind::kSum))
    refuse("it writes to a view that other micro-batches share");
  const bool before = std::exchange(replaces_target_, is_alone);
  const auto restore = c10::make_scope_exit([&] { replaces_target_ = before; });
  const at::Tensor result = compute(call)[0];
  if (impl == nullptr) {
    if (!is_tracked(result)) refuse("it calls " + info.name);
    overwritten_[memory_key(target)] = {target, result};
    return;
  }
  if (!is_alone) return;
  Tracked& state = impl->state;
  if (is_tracked(result)) {
    state = *state_of(result);
  } else {
    if (state.kind != Kind::kRows) refuse("it calls " + info.name);
    state = {.local = take_ranges(result, state.dim, state.owners.ranges_of(own_)).clone(),
             .dim = state.dim,
             .owners = state.owners,
             .whole = result};
  }
  impl->mirror_requires_grad();
}

torch::jit::Stack LossTracker::run(const OperatorCall& given, c10::DispatchKeySet keys) {
  if (given.info().kind == OperatorInfo::Kind::kCollective) {
    has_met_collective_ = true;
    refuse("it calls a collective");
  }
  if (given.info().is_random && given.has("generator") && !given.argument("generator").isNone())
    refuse("it draws from a generator of its own");
  Tensors operands = given.operands();
  bool is_changed = false;
  for (at::Tensor& operand : operands) {
    const at::Tensor before = std::exchange(operand, checked(operand));
    is_changed = is_changed || !before.is_same(operand);
  }
  if (std::ranges::none_of(operands, is_tracked)) return run_plain(given);
  if (is_in_function_forward()) refuse("it calls an autograd.Function");
  const OperatorCall call = is_changed ? given.on(operands) : given;
  const OperatorInfo& info = call.info();
  const bool reads_layout = call.is({"as_strided"}) && !is_kind(operands[0], Kind::kJoined);
  if (info.has_out_argument || reads_layout) refuse("it calls " + info.name);

  // Autocast and composite operators call others, which come here again.
  const c10::DispatchKeySet autocast = keys & c10::autocast_dispatch_keyset;
  const bool casts =
      !autocast.empty() && info.handle.hasKernelForDispatchKey(autocast.highestPriorityTypeId());
  if (Results results = casts ? std::nullopt : rewritten(call)) return call.results_from(*results);
  if (casts || is_decomposed(call)) {
    torch::jit::Stack stack = call.arguments();
    const Scope tracking(this);
    info.handle.callBoxedForDispatchKey(
        casts ? autocast.highestPriorityTypeId() : DispatchKey::CompositeImplicitAutograd, stack);
    return stack;
  }
  if (!allows_numbers_) constants_digest_ += digest_of_constants(call);
  if (!call.returns_tensors() || (info.writes && !is_tracked(operands[0]))) {
    const bool writes_rows = info.writes && is_tracked(operands[0]);
    if (auto results = writes_rows ? std::nullopt : run_on_whole(call)) return std::move(*results);
    if (!call.returns_tensors()) refuse("it reads a value on the host");
  }
  if (!info.writes) return call.results_from(compute(call));
  write(call);
  return {given.operands()[0]};
}

LossTracker::Result LossTracker::finish(const at::Tensor& loss, bool needs_tape) {
  const Scope untracked(nullptr);
  const at::Tensor own = checked(loss);
  const Tracked* state = state_of(own);
  if (!needs_tape && state == nullptr) return {.term = term_of(own)};
  if (!needs_tape && state->kind == Kind::kSum) {
    return {state->local, state->divisor,
            state->divisor.defined() && state->divisor.is_same(label_count_)};
  }
  tape_->finish(tape_value(own, "the loss"));
  if (const auto name = tape_->random_call()) refuse("it draws random numbers in " + *name);
  return {.tape = tape_};
}

bool LossTracker::has_escapes() {
  for (const auto& [memory, entry] : std::exchange(overwritten_, {}))
    once_overwritten_.emplace_back(entry.plain.getIntrusivePtr());
  const auto is_kept = [](const WeakTensor& plain) { return !plain.expired(); };
  return use_->live_count > 0 || std::ranges::any_of(once_overwritten_, is_kept);
}

}  // namespace shardwright
