#include "shardwright/core/search/factor_classes.h"

#include <algorithm>
#include <numeric>

namespace shardwright {

int FactorClasses::add(int64_t extent) {
  members_.push_back({extent});
  return static_cast<int>(members_.size()) - 1;
}

int FactorClasses::root(int member) const {
  while (members_[member].parent >= 0) member = members_[member].parent;
  return member;
}

void FactorClasses::refine(int member, int64_t major_extent) {
  if (major_extent == extent(member)) return;
  const int major = add(major_extent);
  const int minor = add(extent(member) / major_extent);
  members_[major].whole_for = members_[minor].whole_for = members_[member].whole_for;
  members_[member].major = major;
  members_[member].minor = minor;
}

bool FactorClasses::expose_next(Product& stack) const {
  while (!stack.empty()) {
    const int top = stack.back() = root(stack.back());
    const Member& member = members_[top];
    if (member.extent > 1 && member.major < 0) return true;
    stack.pop_back();
    if (member.major >= 0) stack.insert(stack.end(), {member.minor, member.major});
  }
  return false;
}

FactorClasses::Product FactorClasses::finest(const Product& product) const {
  Product result;
  for (Product stack(product.rbegin(), product.rend()); expose_next(stack); stack.pop_back()) {
    result.push_back(stack.back());
  }
  return result;
}

void FactorClasses::keep_whole(const Product& product) {
  for (const int member : finest(product)) {
    if (!is_whole(member)) members_[member].whole_for = cause_;
  }
}

void FactorClasses::unify(const Product& first, const Product& second) {
  Product left(first.rbegin(), first.rend());
  Product right(second.rbegin(), second.rend());
  while (expose_next(left) && expose_next(right)) {
    const int left_factor = left.back();
    const int right_factor = right.back();
    if (extent(left_factor) == extent(right_factor)) {
      // The older member stays the root, which keeps paths short in a graph read front to back.
      const auto [kept, joined] = std::minmax(left_factor, right_factor);
      if (!is_whole(kept)) members_[kept].whole_for = members_[joined].whole_for;
      if (kept != joined) members_[joined].parent = kept;
      left.pop_back();
      right.pop_back();
      continue;
    }
    const int64_t common = std::gcd(extent(left_factor), extent(right_factor));
    if (common == 1) break;
    refine(left_factor, common);
    refine(right_factor, common);
  }
  keep_whole(left);
  keep_whole(right);
}

}  // namespace shardwright
