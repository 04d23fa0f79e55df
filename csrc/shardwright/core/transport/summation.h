#pragma once

#include <deque>
#include <vector>

#include "shardwright/core/shape.h"
#include "shardwright/core/transport/adding.h"
#include "shardwright/core/transport/board.h"
#include "shardwright/core/transport/operation.h"

namespace shardwright {

// Some of a member's terms, which lie apart from its others.
struct Stretch {
  Range range;
  const std::byte* data = nullptr;
  // Whether they are bf16 in a sum of fp32.
  bool is_narrow = false;
};

// Every member gives the same, apart from where its terms lie and where its sum goes.
struct SumRequest {
  Element element = Element::kFloat;
  const std::byte* input = nullptr;
  int64_t count = 0;
  // By member, the elements whose sum it gets. With none, each gets all.
  std::vector<Range> pieces;
  // It may be the very memory of the elements that it gets.
  std::byte* output = nullptr;
  // Tells calls apart that are alike in the rest.
  int tag = 0;
  // The terms, if `input` is null. They ascend, and what none of them covers counts as zero.
  std::vector<Stretch> stretches;
  // Whether `output` keeps what it holds, as the last term. That needs `pieces`.
  bool adds_to_output = false;
  // Whether `output` is fp32 in a sum of bf16. That needs `pieces` too.
  bool widens_output = false;
};

// One member's part in the group's sums, which run one after another, in rounds of a slot each.
// Terms are added in the members' order, so all get the same bits, whatever the size and the
// timing. It is for one thread at a time.
class Summation {
 public:
  Summation(const Board& board, int own) : board_(board), own_(own) {}

  void start(SumRequest request, Ticket ticket);

  // Does what it can without waiting, and returns whether that was anything.
  bool advance();
  size_t unfinished_count() const { return jobs_.size(); }
  // Whether the current sum still needs something that this member has not put out.
  bool awaits(int member) const;

 private:
  enum class Method : uint8_t {
    // Each member adds up everything.
    kWhole,
    // Each adds up its own piece.
    kScatter,
    // And then the others copy that.
    kScatterAndGather,
  };

  struct Job {
    SumRequest request;
    Ticket ticket;
    Method method = Method::kWhole;
    uint64_t stamp = 0;
    // The elements of a piece that one round takes.
    int64_t stride = 0;
    uint64_t first_round = 0;
    uint64_t end_round = 0;
  };

  // The elements that `adder` adds in a round, and where `holder` puts its own term of them.
  static Range part_of(const Job& job, int adder, uint64_t round);
  std::byte* place_of(const Job& job, int holder, int adder, uint64_t round) const;
  bool have_all_reached(std::atomic<uint64_t> Seat::* count, uint64_t round) const;

  const std::byte* own_terms_of(const SumRequest& request, Range part);

  void add_widened(const SumRequest& request, std::byte* total, size_t count);

  bool stage(const Job& job);
  bool add(const Job& job);
  bool gather(const Job& job);

  Board board_;
  int own_;
  std::deque<Job> jobs_;
  uint64_t next_round_ = 0;
  std::vector<const std::byte*> terms_;
  // A round's own terms, where they have to be put together.
  std::vector<std::byte> own_terms_;
  // A round's sum of bf16, and the same in fp32.
  std::vector<std::byte> narrow_total_;
  std::vector<std::byte> wide_total_;
};

}  // namespace shardwright
