#include "shardwright/runtime/pipeline/stage_message.h"

#include <ATen/Functions.h>

#include <cstring>

#include "shardwright/core/step/transfers.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

int64_t aligned(int64_t bytes) { return round_up(bytes, kPayloadAlignment); }

class HeaderWriter {
 public:
  void put(int64_t word) { bytes.append(reinterpret_cast<const char*>(&word), sizeof(word)); }

  template <typename Words>
  void put_list(const Words& words) {
    put(std::ssize(words));
    for (const int64_t word : words) put(word);
  }

  void put_dims(const std::vector<DimLayout>& dims) {
    for (const DimLayout& dim : dims) {
      put(std::ssize(dim));
      for (const Factor& factor : dim) {
        put(factor.extent);
        put_list(factor.bounds);
        put(std::ssize(factor.parts));
        for (const AxisPart& part : factor.parts)
          put_list(Shape{part.axis, part.size, part.stride});
      }
    }
  }

  std::string bytes;
};

class HeaderReader {
 public:
  explicit HeaderReader(std::string_view bytes) : rest(bytes) {}

  int64_t get() {
    int64_t word = 0;
    TORCH_CHECK(rest.size() >= sizeof(word), "a pipeline's message ends too early");
    std::memcpy(&word, rest.data(), sizeof(word));
    rest.remove_prefix(sizeof(word));
    return word;
  }

  template <typename Word = int64_t>
  std::vector<Word> get_list() {
    std::vector<Word> words(get());
    for (Word& word : words) word = static_cast<Word>(get());
    return words;
  }

  std::vector<DimLayout> get_dims(size_t count) {
    std::vector<DimLayout> dims(count);
    for (DimLayout& dim : dims) {
      dim.resize(get());
      for (Factor& factor : dim) {
        factor.extent = get();
        factor.bounds = get_list();
        factor.parts.resize(get());
        for (AxisPart& part : factor.parts) {
          const std::vector<int> fields = get_list<int>();
          part = {fields.at(0), fields.at(1), fields.at(2)};
        }
      }
    }
    return dims;
  }

  std::string_view rest;
};

LayoutRef travelling_layout(const at::Tensor& tensor) {
  const LayoutRef layout = layout_of(tensor);
  return layout->ragged() ? Layout::replicated(tensor.sizes()) : layout->with_pending({});
}

// Where a shard lies in the payload. It keeps its memory order, so views of it stay valid.
at::Tensor place_in(const at::Tensor& payload, int64_t offset, at::ScalarType type,
                    at::IntArrayRef sizes, at::IntArrayRef strides) {
  const int64_t bytes = element_count(sizes) * static_cast<int64_t>(c10::elementSize(type));
  if (bytes == 0) return at::empty(sizes, payload.options().dtype(type));
  return payload.narrow(0, offset, bytes)
      .view(type)
      .as_strided(sizes, strides_in_order_of(sizes, strides));
}

// Returns the shard.
at::Tensor describe_tensor(const at::Tensor& tensor, HeaderWriter& header) {
  TORCH_CHECK(tensor.layout() == at::kStrided, "only dense tensors can cross between stages");
  header.put(static_cast<int64_t>(tensor.scalar_type()));
  header.put(tensor.is_cpu() ? 1 : 0);
  header.put_list(tensor.sizes());
  header.put_list(dense_strides_of(tensor));
  const DistributedImpl* impl = distributed_impl(tensor);
  header.put(impl != nullptr ? 1 : 0);
  if (impl == nullptr) return tensor;
  TORCH_CHECK(!impl->is_shape_only(), "a stage hands on a tensor of shape ", tensor.sizes(),
              " whose data it does not have");
  const LayoutRef layout = travelling_layout(tensor);
  header.put_list(impl->mesh().grid().shape());
  header.put_list(impl->mesh().grid().ranks());
  header.put_dims(layout->dims());
  return read_shard(tensor, impl->mesh(), layout);
}

const DeviceMesh* read_mesh(HeaderReader& header, const DeviceMesh& own_mesh, int rank_offset) {
  std::vector<int> shape = header.get_list<int>();
  std::vector<int> ranks = header.get_list<int>();
  for (int& rank : ranks) rank += rank_offset;
  if (shape == own_mesh.grid().shape() && ranks == own_mesh.grid().ranks()) return &own_mesh;
  return &DeviceMesh::get(own_mesh.communicator(), Mesh(std::move(shape), std::move(ranks)),
                          own_mesh.device());
}

}  // namespace

PackedStageMessage pack_stage_message(const StageMessage& message, c10::Device device,
                                      int64_t capacity) {
  const at::NoGradGuard no_grad;
  HeaderWriter header;
  header.put(message.has_failed ? 1 : 0);
  header.put(std::ssize(message.tensors));
  std::vector<std::pair<at::Tensor, Shape>> shards;
  int64_t bytes = 0;
  for (size_t index = 0; index < message.tensors.size(); ++index) {
    const at::Tensor& tensor = message.tensors[index];
    header.put(tensor.defined() ? 1 : 0);
    if (!tensor.defined()) continue;
    header.put(message.wants_gradient[index] ? 1 : 0);
    shards.emplace_back(describe_tensor(tensor, header), dense_strides_of(tensor));
    bytes += aligned(static_cast<int64_t>(shards.back().first.nbytes()));
  }
  at::Tensor payload = at::empty({std::max(bytes, capacity)}, at::dtype(at::kByte).device(device));
  int64_t offset = 0;
  for (const auto& [shard, strides] : shards) {
    place_in(payload, offset, shard.scalar_type(), shard.sizes(), strides).copy_(shard);
    offset += aligned(static_cast<int64_t>(shard.nbytes()));
  }
  return {header.bytes + message.note, std::move(payload), bytes};
}

StageMessage unpack_stage_message(const std::string& header_bytes, const at::Tensor& payload,
                                  const DeviceMesh& own_mesh, int rank_offset) {
  HeaderReader header(header_bytes);
  StageMessage message{.has_failed = header.get() != 0};
  message.tensors.resize(header.get());
  message.wants_gradient.resize(message.tensors.size());
  int64_t offset = 0;
  for (size_t index = 0; index < message.tensors.size(); ++index) {
    if (header.get() == 0) continue;
    message.wants_gradient[index] = header.get() != 0;
    const auto type = static_cast<at::ScalarType>(header.get());
    const c10::Device device = header.get() != 0 ? at::kCPU : payload.device();
    const Shape sizes = header.get_list();
    const Shape strides = header.get_list();
    const DeviceMesh* mesh = header.get() != 0 ? read_mesh(header, own_mesh, rank_offset) : nullptr;
    const LayoutRef layout =
        mesh != nullptr ? Layout::make(header.get_dims(sizes.size())) : nullptr;
    // A version counter of its own, since writing one tensor does not change the others.
    const at::Tensor shard =
        place_in(payload, offset, type, layout ? layout->local_shape(mesh->coordinate()) : sizes,
                 strides)
            .to(device)
            .variable_data();
    offset += aligned(static_cast<int64_t>(shard.nbytes()));
    message.tensors[index] = layout ? wrap(shard, layout, *mesh, device, strides) : shard;
  }
  message.note = header.rest;
  return message;
}

int64_t gradient_bytes_of(const StageMessage& message) {
  int64_t bytes = 0;
  for (size_t index = 0; index < message.tensors.size(); ++index) {
    if (!message.wants_gradient[index]) continue;
    const at::Tensor& tensor = message.tensors[index];
    const DistributedImpl* impl = distributed_impl(tensor);
    const int64_t count =
        impl == nullptr
            ? tensor.numel()
            : element_count(travelling_layout(tensor)->local_shape(impl->mesh().coordinate()));
    bytes += aligned(count * tensor.element_size());
  }
  return bytes;
}

}  // namespace shardwright
