#include "shardwright/core/transport/channel.h"

#include <algorithm>
#include <cstring>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// The reader can start on one frame while the next is written.
constexpr size_t kFramesInRing = 8;

size_t in_whole_lines(size_t size) { return (size + kCacheLine - 1) / kCacheLine * kCacheLine; }

template <typename Queue>
auto first_with_tag(Queue& queue, int tag) {
  return std::ranges::find(queue, tag, &Queue::value_type::tag);
}

}  // namespace

Channel::Channel(const Board& board, int own, int peer)
    : outgoing_(&board.lane(own, peer)),
      incoming_(&board.lane(peer, own)),
      outgoing_ring_(board.ring(own, peer)),
      incoming_ring_(board.ring(peer, own)) {}

void Channel::send(std::span<const std::byte> data, int tag, Ticket ticket) {
  offered_.push_back({data, tag, std::move(ticket)});
  match(tag);
}

void Channel::receive(std::span<std::byte> data, int tag, Ticket ticket) {
  receiving_.push_back({data, tag, std::move(ticket)});
  untold_.push_back({true, tag, data.size()});
}

void Channel::match(int tag) {
  const auto request = first_with_tag(heard_, tag);
  const auto offer = first_with_tag(offered_, tag);
  if (request == heard_.end() || offer == offered_.end()) return;
  if (request->size != offer->rest.size()) {
    throw TransportError(concatenate("a message has ", offer->rest.size(),
                                     " bytes, and its receiver expects ", request->size));
  }
  sending_.push_back(std::move(*offer));
  offered_.erase(offer);
  heard_.erase(request);
}

bool Channel::advance() {
  bool has_moved = false;
  // In turns, so that the peer is never left with nothing to do.
  while (true) {
    const bool has_written = write_frame();
    if (!read_frame() && !has_written) return has_moved;
    has_moved = true;
  }
}

bool Channel::read_frame() {
  const uint64_t position = incoming_->read;
  if (position == incoming_->written) return false;
  const std::byte* start = &incoming_ring_[position % incoming_ring_.size()];
  Frame frame;
  std::memcpy(&frame, start, sizeof(frame));
  if (frame.is_request) {
    incoming_->read = position + kCacheLine;
    heard_.push_back(frame);
    match(frame.tag);
    return true;
  }
  const auto target = first_with_tag(receiving_, frame.tag);
  std::copy_n(start + kCacheLine, frame.size, target->rest.data());
  incoming_->read = position + kCacheLine + in_whole_lines(frame.size);
  target->rest = target->rest.subspan(frame.size);
  if (target->rest.empty()) {
    target->ticket->is_done = true;
    receiving_.erase(target);
  }
  return true;
}

bool Channel::write_frame() {
  if (untold_.empty() && sending_.empty()) return false;
  const uint64_t position = outgoing_->written;
  const size_t capacity = outgoing_ring_.size();
  const size_t offset = position % capacity;
  // A frame never wraps around, so one that starts in the last line carries nothing.
  const size_t size = untold_.empty()
                          ? std::min({sending_.front().rest.size(), capacity / kFramesInRing,
                                      capacity - offset - kCacheLine})
                          : 0;
  const uint64_t end = position + kCacheLine + in_whole_lines(size);
  if (end - outgoing_->read > capacity) return false;
  std::byte* start = &outgoing_ring_[offset];
  if (!untold_.empty()) {
    std::memcpy(start, &untold_.front(), sizeof(Frame));
    outgoing_->written = end;
    untold_.pop_front();
    return true;
  }
  Transfer<const std::byte>& source = sending_.front();
  const Frame frame{false, source.tag, size};
  std::memcpy(start, &frame, sizeof(frame));
  std::copy_n(source.rest.data(), size, start + kCacheLine);
  outgoing_->written = end;
  source.rest = source.rest.subspan(size);
  if (source.rest.empty()) {
    source.ticket->is_done = true;
    sending_.pop_front();
  }
  return true;
}

}  // namespace shardwright
