#include "shardwright/runtime/pipeline/stage_transport.h"

#include <ATen/Functions.h>
#include <c10/core/StreamGuard.h>

#include <cstring>

#include "shardwright/core/error.h"
#include "shardwright/core/step/transfers.h"
#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/record.h"
#include "shardwright/runtime/comm/side_stream.h"

namespace shardwright {
namespace {

// The first message on the host has a fixed size: two lengths, and the start of the header.
struct Envelope {
  int64_t header_bytes = 0;
  int64_t payload_bytes = 0;
  std::array<char, 4080> header_start{};
};

enum class HostMessage : uint8_t { kEnvelope, kRestOfHeader, kRestOfPayload };

int tag_of(int id, HostMessage message) { return 1 + 3 * id + static_cast<int>(message); }

// Waiting for older sends frees their memory. A program finishes even if every send blocks.
constexpr size_t kMostPayloadsLeaving = 8;

Envelope& envelope_in(const at::Tensor& bytes) { return *static_cast<Envelope*>(bytes.data_ptr()); }

}  // namespace

StageTransport::StageTransport(const DeviceMesh& own_mesh, const std::vector<int>& ranks,
                               const std::vector<int>& rank_of_stage, PipelineTransport transport)
    : mesh_(own_mesh), transport_(transport), host_(own_mesh.communicator()->group(ranks, true)) {
  if (transport == PipelineTransport::kEdges) {
    make_edge_groups(ranks, rank_of_stage);
    return;
  }
  const Group& group = mesh_.communicator()->group(ranks);
  for (const int rank : ranks) groups_[rank] = &group;
  if (transport != PipelineTransport::kBatched) return;
  // NCCL wants every member in a group's first batched call, and blocks while it first connects a
  // pair of ranks in one direction.
  const at::Tensor bytes =
      at::zeros({2, group.size(), 1}, at::dtype(at::kByte).device(mesh_.device()));
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int64_t member = 0; member < group.size(); ++member) {
    if (member == group.own_index()) continue;
    sent.push_back({group.ranks()[member], bytes[0][member]});
    received.push_back({group.ranks()[member], bytes[1][member]});
  }
  group.exchange("all_to_all", sent, received, bytes);
  bytes.cpu();
}

void StageTransport::make_edge_groups(const std::vector<int>& ranks,
                                      const std::vector<int>& rank_of_stage) {
  Communicator& communicator = *mesh_.communicator();
  const std::string own = bracketed(ranks);
  const Outcome lists = agree(communicator, ranks, {.gathered = {own}}, "a pipeline's ranks");
  if (std::ranges::count(lists.gathered, own) != std::ssize(ranks))
    fail("ranks list their pipeline in different orders:",
         list_by_rank(host_.ranks(), lists.gathered));
  // Making a group waits for its other member, and one order for all keeps that from deadlocking.
  for (const auto& [low, high] : pipeline_edges(ranks, rank_of_stage)) {
    if (low == mesh_.rank() || high == mesh_.rank())
      groups_[low + high - mesh_.rank()] = &communicator.group({low, high});
  }
}

Wait StageTransport::start_on_host(bool sends, int peer, int tag, const at::Tensor& data,
                                   const std::string& description) const {
  return host_.start_transfers({{sends, {peer, data}, tag, description}}, false)[0];
}

void StageTransport::send_on_host(const Posting& posting, const PackedStageMessage& packed) {
  const auto send = [&](HostMessage message, const at::Tensor& data) {
    headers_leaving_.push_back(
        start_on_host(true, posting.peer, tag_of(posting.id, message), data, posting.description));
  };
  const at::Tensor bytes = at::zeros({sizeof(Envelope)}, at::kByte);
  Envelope& envelope = envelope_in(bytes);
  envelope.header_bytes = std::ssize(packed.header);
  envelope.payload_bytes = packed.payload_bytes;
  const size_t copied =
      packed.header.copy(envelope.header_start.data(), envelope.header_start.size());
  send(HostMessage::kEnvelope, bytes);
  if (copied < packed.header.size()) {
    const at::Tensor rest =
        at::empty({envelope.header_bytes - static_cast<int64_t>(copied)}, at::kByte);
    packed.header.copy(static_cast<char*>(rest.data_ptr()), std::string::npos, copied);
    send(HostMessage::kRestOfHeader, rest);
  }
  if (uses_capacities() && packed.payload_bytes > posting.capacity)
    send(HostMessage::kRestOfPayload, packed.payload.slice(0, posting.capacity));
  announce_collective("send", {mesh_.rank(), posting.peer}, packed.payload_bytes);
}

void StageTransport::start_payloads(const Payloads& payloads) {
  std::vector<PointToPoint> transfers;
  std::vector<int> ids;
  for (const auto& [transfer, id] : payloads) {
    if (transfer.message.data.numel() == 0) continue;
    transfers.push_back(transfer);
    ids.push_back(id);
  }
  std::vector<Wait> waits;
  if (transport_ == PipelineTransport::kBatched && !transfers.empty()) {
    waits = groups_.at(transfers[0].message.peer)->start_transfers(transfers, true);
  } else {
    // A batch of one uses the group's own communicator, where NCCL may make another for the pair.
    const bool as_batch = transport_ == PipelineTransport::kEdges;
    for (const PointToPoint& transfer : transfers)
      waits.push_back(groups_.at(transfer.message.peer)->start_transfers({transfer}, as_batch)[0]);
  }
  for (size_t index = 0; index < waits.size(); ++index) {
    if (transfers[index].sends) {
      payloads_leaving_.push_back(waits[index]);
    } else {
      expected_.at(ids[index]).payload_arrival = waits[index];
    }
  }
}

void StageTransport::start_unsized_receives(std::optional<int> last) {
  // One by one, since a later header may come only after the payload before it has left.
  while (last ? std::ranges::count(unsized_, *last) > 0 : !unsized_.empty()) {
    const int id = unsized_.front();
    unsized_.pop_front();
    Expected& expected = expected_.at(id);
    expected.header_arrival();
    // It need not wait for what the device is still computing.
    const c10::Stream computing = current_stream(mesh_.device());
    const c10::StreamGuard guard(side_stream(mesh_.device(), SideWork::kReceive));
    expected.payload = expected.payload.new_empty({envelope_in(expected.envelope).payload_bytes});
    keep_for_stream(expected.payload, computing);
    start_payloads({{{false, {expected.peer, expected.payload}, 0, expected.description}, id}});
  }
}

void StageTransport::post(const std::vector<Posting>& postings) {
  Payloads payloads;
  for (const Posting& posting : postings) {
    at::Tensor payload;
    if (posting.sent) {
      send_on_host(posting, *posting.sent);
      start_unsized_receives(std::nullopt);
      payload = posting.sent->payload;
      if (uses_capacities()) payload = payload.narrow(0, 0, posting.capacity);
    } else {
      payload = at::empty({posting.capacity}, at::dtype(at::kByte).device(mesh_.device()));
      const at::Tensor envelope = at::empty({sizeof(Envelope)}, at::kByte);
      expected_[posting.id] = {
          posting.peer, posting.description, envelope, payload,
          start_on_host(false, posting.peer, tag_of(posting.id, HostMessage::kEnvelope), envelope,
                        posting.description)};
      if (!uses_capacities()) unsized_.push_back(posting.id);
    }
    payloads.push_back(
        {{posting.sent.has_value(), {posting.peer, payload}, 0, posting.description}, posting.id});
  }
  start_payloads(payloads);
  for (; payloads_leaving_.size() > kMostPayloadsLeaving; payloads_leaving_.pop_front())
    payloads_leaving_.front()();
}

StageTransport::Delivery StageTransport::take(int id, const PackedStageMessage* pretended) {
  start_unsized_receives(id);
  const Expected expected = std::move(expected_.extract(id).mapped());
  const auto receive = [&](HostMessage message, int64_t count) {
    at::Tensor bytes = at::empty({count}, at::kByte);
    start_on_host(false, expected.peer, tag_of(id, message), bytes, expected.description)();
    return bytes;
  };
  expected.header_arrival();
  expected.payload_arrival();
  if (pretended != nullptr) {
    const int64_t bytes = pretended->payload_bytes;
    const at::Tensor payload =
        expected.payload.numel() < bytes ? expected.payload.new_empty({bytes}) : expected.payload;
    payload.narrow(0, 0, bytes).copy_(pretended->payload);
    return {unpack_stage_message(pretended->header, payload, mesh_, 0), bytes};
  }
  const Envelope& envelope = envelope_in(expected.envelope);
  std::string header(envelope.header_start.data(),
                     std::min(envelope.header_bytes, std::ssize(envelope.header_start)));
  if (const int64_t missing = envelope.header_bytes - std::ssize(header); missing > 0) {
    header.append(static_cast<const char*>(receive(HostMessage::kRestOfHeader, missing).data_ptr()),
                  missing);
  }
  at::Tensor payload = expected.payload;
  if (const int64_t missing = envelope.payload_bytes - payload.numel(); missing > 0)
    payload = at::cat({payload, receive(HostMessage::kRestOfPayload, missing)});
  return {unpack_stage_message(header, payload, mesh_, mesh_.rank() - expected.peer),
          envelope.payload_bytes};
}

void StageTransport::finish() {
  for (const Wait& wait : std::exchange(payloads_leaving_, {})) wait();
  for (const Wait& wait : std::exchange(headers_leaving_, {})) wait();
}

}  // namespace shardwright
