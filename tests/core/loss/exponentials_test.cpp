#include "shardwright/core/loss/exponentials.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace shardwright {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Exponentials, AreWithinTwoUnitsOfTheLastPlace) {
  std::vector<float> scores(100'001);
  for (size_t at = 0; at < scores.size(); ++at) scores[at] = static_cast<float>(at) * -8.6e-4F;
  std::vector<float> terms(scores.size());
  write_exponentials(scores, 0, 1, terms.data());
  EXPECT_EQ(terms[0], 1);
  for (size_t at = 0; at < scores.size(); ++at) {
    ASSERT_NEAR(terms[at] / std::exp(double{scores[at]}), 1,
                2 * std::numeric_limits<float>::epsilon());
  }
}

TEST(Exponentials, KeepWhatIsNoNumberAndDropWhatIsMasked) {
  const std::vector<float> scores{-kInfinity, -1e30F, NAN, 3};
  std::vector<float> terms(scores.size());
  write_exponentials(scores, peak_of(scores, -kInfinity), 2, terms.data());
  EXPECT_EQ(terms[0], 0);
  EXPECT_EQ(terms[1], 0);
  EXPECT_TRUE(std::isnan(terms[2]));
  EXPECT_EQ(terms[3], 2);
}

TEST(Exponentials, FindThePeakOfBFloat16AtAnyPlace) {
  const auto bits = [](float value) {
    return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16U);
  };
  for (size_t place = 0; place < 70; ++place) {
    std::vector<uint16_t> scores(70, bits(-4));
    scores[place] = bits(-0.5F);
    ASSERT_EQ(peak_of(scores, -9), -0.5F);
    ASSERT_EQ(peak_of(scores, 1), 1);
  }
}

}  // namespace
}  // namespace shardwright
