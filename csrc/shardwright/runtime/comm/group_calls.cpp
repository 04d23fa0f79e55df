// How a collective is announced, compared between ranks, and awaited.

#include <ATen/Functions.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <cstring>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/group.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/record.h"
#include "shardwright/runtime/comm/tags.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {
namespace {

constexpr size_t kTextBytes = 1024;
constexpr size_t kUsualTextBytes = 192;
constexpr size_t kHashDigits = 16;

std::string hexadecimal(uint64_t value) {
  std::string digits = concatenate(std::hex, value);
  return std::string(kHashDigits - digits.size(), '0') + digits;
}

}  // namespace

uint64_t hash_bytes(uint64_t hash, std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], std::min(sizeof(word), bytes.size() - at));
    hash = mix_hash(hash, word);
  }
  return mix_hash(hash, bytes.size());
}

Group::Group(std::vector<int> ranks, std::unique_ptr<Transport> transport,
             const Surroundings& surroundings)
    : ranks_(std::move(ranks)),
      own_index_(std::ranges::lower_bound(ranks_, surroundings.own_rank) - ranks_.begin()),
      name_("ranks " + describe_ranks(ranks_)),
      transport_(std::move(transport)),
      monitor_(surroundings.monitor),
      limiter_(surroundings.limiter),
      is_within_host_(surroundings.network.share_host(ranks_.front(), ranks_.back())),
      channel_(surroundings.channel) {}

CallMark Group::mark(int tag) const {
  return channel_ ? monitor_.mark(*channel_, ranks_, tag) : CallMark{};
}

bool Group::prefers_messages(c10::Device device) const {
  monitor_.expect_alive();
  return size() == 1 || transport_->prefers_messages(device);
}

Group::Call Group::begin(const char* kind, const at::Tensor& like, int64_t count,
                         int64_t largest) const {
  monitor_.expect_alive();
  limiter_.admit(this, is_within_host_);
  announce_collective(kind, ranks_, largest * like.element_size());
  const Purpose& purpose = current_purpose();
  std::string text;
  text.reserve(kUsualTextBytes);
  text.append(purpose.step.empty() ? kind : purpose.step).append(", ");
  if (purpose.step.empty()) text.append(std::to_string(count)).append(" of ");
  text += c10::toString(like.scalar_type());
  // Ranks may come to the same collective through different operators.
  const uint64_t hash = mix_hash(hash_bytes(0, text), count);
  if (!purpose.operation.empty()) text.append(", for ").append(purpose.operation);
  text.append(" (call ").append(std::to_string(++call_count_)).append(" of ").append(name_) += ')';
  if (is_checking()) {
    const uint64_t origin = purpose.origin.value_or(0);
    const std::string tensor =
        origin == 0 ? "" : ", on the tensor " + hexadecimal(origin).substr(0, 6);
    expect_same(mix_hash(hash, origin), text + tensor,
                "ranks are in different calls, or in the same call on different tensors",
                like.device());
  }
  const int tag = static_cast<int>(hash >> 33U);
  return {kind, std::move(text), tag, like.device(), mark(tag)};
}

void Group::complete(const Call& call, const std::function<Requests()>& start) const {
  const ProfileRange range(call.kind);
  const WaitLedger::Entry entry;
  // An accelerator's call is watched until its stream has passed this, which holds no tensor.
  const c10::Device device = call.device;
  const auto event = device.is_cpu() ? nullptr : std::make_shared<c10::Event>(device.type());
  const auto wait = [&] {
    for (const Request& request : start()) {
      try {
        request.wait();
      } catch (const std::exception& error) {
        if (request.peer < 0) throw;
        throw std::runtime_error(
            concatenate("no answer from rank ", request.peer, ": ", error.what()));
      }
    }
    if (event) event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  };
  const auto is_done = [event, device] {
    const c10::DeviceGuard guard(device);
    return event->query();
  };
  monitor_.watch(call.text, std::cref(wait), event ? is_done : std::function<bool()>(), call.mark);
}

void Group::deliver(const Call& call, const std::vector<Message>& sent,
                    const std::vector<Message>& received) const {
  complete(call, [&] { return transport_->start_messages(sent, received, call.device, call.tag); });
}

std::vector<std::string> Group::gather_texts(const std::string& text, c10::Device device) const {
  if (size() == 1) return {text};
  const at::Tensor own = at::zeros({kTextBytes}, at::kByte);
  std::memcpy(own.data_ptr(), text.data(), std::min(text.size(), kTextBytes - 1));
  const std::string shown = text.starts_with('#') ? text.substr(kHashDigits + 1) : text;
  const at::Tensor stack =
      stack_of({"agreement", shown, kTextTag, device, mark(kTextTag)}, own.to(device)).cpu();
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int64_t member = 0; member < size(); ++member) {
    texts.emplace_back(static_cast<const char*>(stack[member].const_data_ptr()));
  }
  return texts;
}

void Group::expect_same(uint64_t hash, const std::string& text, const char* complaint,
                        c10::Device device) const {
  const std::string mark = "#" + hexadecimal(hash);
  std::vector<std::string> texts = gather_texts(mark + text, device);
  if (std::ranges::all_of(texts, [&](const std::string& other) { return other.starts_with(mark); }))
    return;
  for (std::string& other : texts) other.erase(0, other.starts_with('#') ? mark.size() : 0);
  TORCH_CHECK(false, "SHARDWRIGHT_CHECK: ", complaint, ":", list_by_rank(ranks_, texts));
}

}  // namespace shardwright
