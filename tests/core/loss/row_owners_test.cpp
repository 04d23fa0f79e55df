#include "shardwright/core/loss/row_owners.h"

#include <gtest/gtest.h>

#include <random>

namespace shardwright {
namespace {

constexpr int kOwnerCount = 4;

// The owner of each index.
std::vector<int> listed(const RowOwners& owners) {
  std::vector<int> list(owners.size(), -1);
  for (int owner = 0; owner < kOwnerCount; ++owner) {
    for (const Range& range : owners.ranges_of(owner))
      std::fill(list.begin() + range.begin, list.begin() + range.end, owner);
  }
  return list;
}

TEST(RowOwners, SlicesAndRepeatsKeepEachIndexWithItsOwner) {
  const RowOwners owners = RowOwners::consecutive(Shape{2, 0, 3, 1});
  EXPECT_EQ(listed(owners), (std::vector{0, 0, 2, 2, 2, 3}));
  EXPECT_EQ(listed(owners.sliced({1, 4})), (std::vector{0, 2, 2}));
  EXPECT_EQ(owners.sliced({4, 2}).size(), 0);
  EXPECT_EQ(listed(owners.repeated(Shape{0, 2, 0, 0, 1, 0})), (std::vector{0, 0, 2}));
}

TEST(RowOwners, AFactorHasOwnersOnlyIfNoOwnerIsCut) {
  const RowOwners owners = RowOwners::consecutive(Shape{2, 4});
  EXPECT_EQ(owners.of_factor(1, 2), RowOwners::consecutive(Shape{1, 2}));
  EXPECT_FALSE(owners.of_factor(1, 3));
  EXPECT_FALSE(owners.of_factor(2, 1));
  EXPECT_EQ(owners.expanded(3, 5).of_factor(3, 5), owners);
}

TEST(RowOwners, ASelectionFindsEachIndexAmongItsOwnersEntries) {
  std::mt19937 random(1);
  for (int draw = 0; draw < 200; ++draw) {
    Shape counts(kOwnerCount);
    for (int64_t& count : counts) count = 1 + static_cast<int64_t>(random() % 3);
    const RowOwners owners = RowOwners::consecutive(counts).expanded(2, 1);
    const std::vector<int> before = listed(owners);
    Shape indices(random() % 9);
    for (int64_t& index : indices) index = static_cast<int64_t>(random() % before.size());
    const int own = draw % kOwnerCount;
    std::vector<int> after;
    Shape places;
    for (const int64_t index : indices) {
      after.push_back(before[index]);
      if (before[index] == own)
        places.push_back(std::count(before.begin(), before.begin() + index, own));
    }
    const RowOwners::Selection selection = owners.selected(indices, own);
    EXPECT_EQ(listed(selection.owners), after);
    EXPECT_EQ(selection.local_indices, places);
  }
}

}  // namespace
}  // namespace shardwright
