// Every operator runs the CPU's kernel, later, on the current stream. The host learns the shapes of
// its results from the meta kernel. Where those depend on values it has to wait, as on CUDA.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <shared_mutex>
#include <sstream>

#include "memory.h"
#include "plug_in.h"

namespace simulator {
namespace {

using Access = Launch::Access;
using torch::jit::Stack;

template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Whatever modes and autocasting the caller is in, they are not for the kernel's own calls.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

// The arguments stay alive meanwhile: older torch drops several `out=` tensors before it returns
// them.
Stack results_of(const c10::OperatorHandle& handle, c10::DispatchKey key, const Stack& arguments) {
  Stack stack = arguments;
  handle.redispatchBoxed(c10::DispatchKeySet(key), &stack);
  return stack;
}

// As on CUDA, the only CPU tensors that may take part are scalars that are read, and indices.
c10::Device common_device(const c10::FunctionSchema& schema, const Stack& arguments) {
  const std::vector<at::Tensor> all = tensors_in(arguments);
  const auto first = std::ranges::find_if(all, &at::Tensor::is_privateuseone);
  const c10::Device device = first != all.end() ? first->device() : resolved(kType);
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    const bool takes_host_indices = argument.name() == "indices" && arguments[index].isList();
    for (const at::Tensor& tensor : tensors_in(arguments[index])) {
      const bool is_allowed =
          tensor.is_cpu() && !is_written(argument) && (tensor.dim() == 0 || takes_host_indices);
      TORCH_CHECK(tensor.device() == device || is_allowed,
                  "Expected all tensors to be on the same device, but ", schema.name(), " got ",
                  device, " and ", tensor.device());
    }
  }
  return device;
}

// The results of the meta kernel, or nothing if it cannot tell. Meta kernels are slow, so their
// answers are kept.
std::optional<Stack> predict_results(const c10::OperatorHandle& handle, const Stack& arguments) {
  static std::mutex mutex;
  static auto* const known = new std::unordered_map<std::string, std::optional<Stack>>();
  std::ostringstream key;
  key << handle.operator_name();
  for (const c10::IValue& argument : arguments) {
    const auto describe = [&](const at::Tensor& tensor) {
      key << tensor.scalar_type() << tensor.sizes() << tensor.strides()
          << tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return at::Tensor();
    };
    const c10::IValue rest = map_tensors(argument, describe);
    if (!rest.isTensor() && !rest.isGenerator()) key << rest;
    key << ';';
  }
  if (const std::scoped_lock lock(mutex); known->contains(key.str())) return known->at(key.str());
  std::optional<Stack> stack = Stack();
  for (const c10::IValue& argument : arguments) {
    const auto on_meta = [](const at::Tensor& tensor) {
      if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(),
                               tensor.options().device(at::kMeta));
    };
    stack->push_back(argument.isGenerator() ? c10::IValue()
                     : argument.isDevice()  ? c10::Device(at::kMeta)
                                            : map_tensors(argument, on_meta));
  }
  try {
    stack = results_of(handle, c10::DispatchKey::Meta, *stack);
    if (std::ranges::any_of(*stack, &c10::IValue::isScalar)) stack.reset();
  } catch (const std::exception&) {
    stack.reset();
  }
  const std::scoped_lock lock(mutex);
  return (*known)[key.str()] = stack;
}

at::Generator next_host_generator(const c10::IValue& given, c10::Device device) {
  at::Generator generator =
      given.isNone() ? default_generator(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().type() == kType, "Expected a generator of the simulated device");
  generator.set_offset(generator.get_offset() + 4);
  return at::detail::createCPUGenerator(
      c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + generator.get_offset()));
}

Stack host_arguments(const c10::FunctionSchema& schema, const Stack& arguments, c10::Device device,
                     Launch& launch) {
  Stack stack;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    const auto on_host = [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu())
        return launch.use(tensor, is_written(argument) ? Access::kWrite : Access::kRead);
      at::Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    };
    stack.push_back(argument.name() == "generator" ? next_host_generator(arguments[index], device)
                    : arguments[index].isDevice()  ? c10::Device(at::kCPU)
                                                   : map_tensors(arguments[index], on_host));
  }
  return stack;
}

// A kernel that is running when the process ends would find torch half destroyed.
std::shared_mutex& running_kernels() {
  static auto* const mutex = new std::shared_mutex();
  return *mutex;
}

void enqueue_copy(const at::Tensor& source, const at::Tensor& target, bool reads_in_place) {
  const PlainDispatch plain;
  Launch launch("a copy", Stream::current((target.is_cpu() ? source : target).device()));
  const at::Tensor from = reads_in_place ? launch.use(source, Access::kRead) : source.clone();
  launch.enqueue([from, to = launch.use(target, Access::kWrite)] {
    const std::shared_lock lock(running_kernels());
    to.copy_(from);
  });
}

// Only a plain copy of pinned memory can go on while the host does.
at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!source.is_cpu() && !target.is_cpu()) {
    // As on CUDA, a copy between two devices orders their current streams both ways.
    Stream& source_stream = Stream::current(source.device());
    Stream& target_stream = Stream::current(target.device());
    target_stream.wait_for(source_stream.mark());
    enqueue_copy(source, target, true);
    source_stream.wait_for(target_stream.mark());
    return target;
  }
  // CUDA returns at once too.
  if (target.numel() == 0) return target;
  const at::Tensor& host = source.is_cpu() ? source : target;
  const bool is_direct = is_pinned(host.const_data_ptr()) && host.is_non_overlapping_and_dense();
  Stream& stream = Stream::current((source.is_cpu() ? target : source).device());
  if (source.is_cpu() || is_direct) {
    enqueue_copy(source, target, is_direct);
    if (!non_blocking)
      host_wait(stream.mark(), source.is_cpu() ? HostWait::kUpload : HostWait::kRead);
    return target;
  }
  Launch launch("a copy to the host", stream);
  const at::Tensor from = launch.use(source, Access::kRead);
  launch.enqueue([] {});
  host_wait(stream.mark(), HostWait::kRead);
  return target.copy_(from);
}

// The argument that a result is, or null for a new one.
const c10::IValue* aliased_argument(const c10::FunctionSchema& schema, size_t result,
                                    const Stack& arguments) {
  const c10::AliasInfo* const alias = schema.returns()[result].alias_info();
  for (size_t index = 0; alias != nullptr && index < arguments.size(); ++index) {
    const c10::AliasInfo* const own = schema.arguments()[index].alias_info();
    if (own != nullptr && own->beforeSets() == alias->beforeSets()) return &arguments[index];
  }
  return nullptr;
}

// Allocates new results like `like`, and resizes `out=` arguments.
Stack make_results(const c10::FunctionSchema& schema, const Stack& arguments, const Stack& like,
                   c10::Device device) {
  Stack results;
  for (size_t index = 0; index < like.size(); ++index) {
    const c10::IValue* const argument = aliased_argument(schema, index, arguments);
    if (argument != nullptr && argument->isTensor())
      at::native::resize_output(argument->toTensor(), like[index].toTensor().sizes());
    const auto allocate = [&](const at::Tensor& tensor) {
      return at::empty_like(tensor, tensor.options().device(device));
    };
    results.push_back(argument != nullptr ? *argument : map_tensors(like[index], allocate));
  }
  return results;
}

Stack run_now(const c10::OperatorHandle& handle, const Stack& arguments, c10::Device device) {
  const c10::FunctionSchema& schema = handle.schema();
  Launch launch(schema.name(), Stream::current(device));
  Stack stack = host_arguments(schema, arguments, device, launch);
  launch.enqueue([] {});
  host_wait(Stream::current(device).mark(), HostWait::kRead);
  for (size_t index = 0; index < stack.size(); ++index) {
    if (schema.arguments()[index].is_out()) stack[index] = stack[index].toTensor().clone();
  }
  stack = results_of(handle, c10::DispatchKey::CPU, stack);
  Stack results = make_results(schema, arguments, stack, device);
  const std::vector<at::Tensor> values = tensors_in(stack);
  const std::vector<at::Tensor> targets = tensors_in(results);
  for (size_t index = 0; index < values.size(); ++index)
    enqueue_copy(values[index], targets[index], false);
  return results;
}

void run_later(const c10::OperatorHandle& handle, const Stack& arguments, const Stack& results,
               c10::Device device) {
  const c10::FunctionSchema& schema = handle.schema();
  Launch launch(schema.name(), Stream::current(device));
  Stack targets;
  for (size_t index = 0; index < results.size(); ++index) {
    const auto use = [&](const at::Tensor& tensor) { return launch.use(tensor, Access::kWrite); };
    const bool is_new = schema.returns()[index].alias_info() == nullptr;
    targets.push_back(is_new ? map_tensors(results[index], use) : c10::IValue());
  }
  launch.enqueue(
      [handle, targets, stack = host_arguments(schema, arguments, device, launch)]() mutable {
        const std::shared_lock lock(running_kernels());
        stack = results_of(handle, c10::DispatchKey::CPU, stack);
        for (size_t index = 0; index < targets.size(); ++index) {
          const std::vector<at::Tensor> values = tensors_in(stack[index]);
          const std::vector<at::Tensor> own = tensors_in(targets[index]);
          for (size_t item = 0; item < std::min(values.size(), own.size()); ++item)
            own[item].copy_(values[item]);
        }
      });
}

void run_operator(const c10::OperatorHandle& handle, Stack* stack) {
  const PlainDispatch plain;
  const c10::FunctionSchema& schema = handle.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(schema, arguments);
  const bool is_in_place = schema.name().ends_with('_') && is_written(schema.arguments()[0]);
  const std::optional<Stack> like = is_in_place ? Stack(schema.returns().size(), arguments[0])
                                                : predict_results(handle, arguments);
  const Stack results =
      like ? make_results(schema, arguments, *like, device) : run_now(handle, arguments, device);
  if (like) run_later(handle, arguments, results, device);
  stack->insert(stack->end(), results.begin(), results.end());
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pins, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pins.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pins*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys,
                                           c10::dtype_or_default(type));
}

void grow_storage_of(const at::Tensor& tensor) {
  const size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                        tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes())
    at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage_of(tensor);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema demands it.
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_sizes_contiguous(sizes);
  if (!strides.empty()) impl.set_sizes_and_strides(sizes, strides);
  impl.set_storage_offset(offset);
  grow_storage_of(tensor);
  return tensor;
}

void record_tensor_stream(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), Stream::of(stream));
}

// As on CUDA, `.data` takes a tensor from the host, so moving a module keeps its parameters' ties.
bool can_take_data_of(const at::Tensor& tensor, const at::Tensor& other) {
  const auto is_plain = [](const at::Tensor& one) {
    return one.key_set().has(c10::DispatchKey::Dense) && one.has_storage() && !one.is_meta();
  };
  return tensor.key_set() == other.key_set() || (is_plain(tensor) && is_plain(other));
}

torch::Library& library_for(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

}  // namespace

void register_kernels() {
  torch::Library& aten = library_for("aten", c10::DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("record_stream", record_tensor_stream);
  aten.impl("_has_compatible_shallow_copy_type", can_take_data_of);
  aten.impl("_copy_from", copy_from);
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    library_for("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());

  // These touch no data, or are made of other operators.
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("set_.source_Storage",
            static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("native_dropout", at::native::native_dropout_cpu);

  const auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<run_operator>(); };
  library_for("_", c10::DispatchKey::PrivateUse1).fallback(boxed());
  // For a device that torch does not know, these would raise, or take a roundabout way.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    aten.impl(name, boxed());
  std::atexit([] { running_kernels().lock(); });
}

}  // namespace simulator
