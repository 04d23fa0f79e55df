#pragma once

#include <optional>
#include <vector>

#include "shardwright/core/shape.h"

namespace shardwright {

// Sets of factors that must be split alike if no data is to move: a union-find whose members can
// also be refined. Once a dimension of 576 has met a view as 9 x 64, and the 9 has met attention
// with 3 KV heads, it consists of the classes 3 x 3 x 64.
class FactorClasses {
 public:
  using Product = std::vector<int>;

  int add(int64_t extent);
  // Names the cause of whatever is made whole from now on.
  void blame(int cause) { cause_ = cause; }

  // Declares two products to be one dimension. What cannot be lined up must stay whole.
  void unify(const Product& first, const Product& second);
  void keep_whole(const Product& product);

  // The finest classes that make up a product, major first, without those of extent 1.
  Product finest(const Product& product) const;

  int64_t extent(int member) const { return members_[member].extent; }
  bool is_whole(int member) const { return members_[member].whole_for.has_value(); }
  int cause_of(int member) const { return members_[member].whole_for.value_or(-1); }

 private:
  struct Member {
    int64_t extent = 1;
    int parent = -1;
    int major = -1;
    int minor = -1;
    std::optional<int> whole_for;
  };

  int root(int member) const;
  void refine(int member, int64_t major_extent);
  // Leaves a finest class at the back of `stack`, if any remains.
  bool expose_next(Product& stack) const;

  std::vector<Member> members_;
  int cause_ = -1;
};

}  // namespace shardwright
