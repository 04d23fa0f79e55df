#pragma once

#include <deque>
#include <span>

#include "shardwright/core/transport/board.h"
#include "shardwright/core/transport/operation.h"

namespace shardwright {

// One member's messages to and from another. As on Gloo, those of one tag arrive in order, and a
// message leaves only once its receive has been posted. So a ring can always be emptied, and no
// message is ever set aside. It is for one thread at a time.
class Channel {
 public:
  Channel(const Board& board, int own, int peer);

  void send(std::span<const std::byte> data, int tag, Ticket ticket);
  void receive(std::span<std::byte> data, int tag, Ticket ticket);

  // Does what it can without waiting, and returns whether that was anything.
  bool advance();
  size_t unfinished_count() const { return offered_.size() + sending_.size() + receiving_.size(); }

 private:
  // It takes one cache line of a ring, and `size` bytes follow it unless it is a request.
  struct Frame {
    bool is_request = false;
    int tag = 0;
    size_t size = 0;
  };

  template <typename Byte>
  struct Transfer {
    std::span<Byte> rest;
    int tag = 0;
    Ticket ticket;
  };

  bool read_frame();
  bool write_frame();
  void match(int tag);

  Lane* outgoing_;
  Lane* incoming_;
  std::span<std::byte> outgoing_ring_;
  std::span<std::byte> incoming_ring_;

  // The peer's requests that no send has met, and our own that it has not been told of.
  std::deque<Frame> heard_;
  std::deque<Frame> untold_;
  // Sends that wait for a request, and those that have met one.
  std::deque<Transfer<const std::byte>> offered_;
  std::deque<Transfer<const std::byte>> sending_;
  std::deque<Transfer<std::byte>> receiving_;
};

}  // namespace shardwright
