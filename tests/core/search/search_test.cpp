#include <gtest/gtest.h>

#include "graphs.h"
#include "shardwright/core/error.h"
#include "shardwright/core/search/degrees.h"
#include "shardwright/core/search/factor_classes.h"
#include "shardwright/core/search/sample_mixing.h"
#include "shardwright/core/search/tensor_parallel.h"

namespace shardwright::testing {
namespace {

TEST(FactorClasses, RefineToTheFinestView) {
  FactorClasses classes;
  const int features = classes.add(576);
  const int heads = classes.add(9);
  const int width = classes.add(64);
  classes.unify({features}, {heads, width});
  classes.keep_whole({width});
  classes.unify({heads}, {classes.add(3), classes.add(3)});
  std::vector<std::pair<int64_t, bool>> found;
  for (const int member : classes.finest({features}))
    found.emplace_back(classes.extent(member), classes.is_whole(member));
  EXPECT_EQ(found, (std::vector<std::pair<int64_t, bool>>{{3, false}, {3, false}, {64, true}}));
}

TEST(TensorParallel, ResidualMlpsAreSplitByTheirWidth) {
  Graph graph;
  int hidden = add_input(graph, {4, 8}, false);
  std::vector<int> weights;
  for (int block = 0; block < 2; ++block) {
    weights.push_back(add_input(graph, {8, 30}, true));
    const int wide = add_node(graph, "gelu", {add_node(graph, "mm", {hidden, weights.back()})});
    weights.push_back(add_input(graph, {30, 8}, true));
    hidden = add_node(graph, "addmm", {hidden, wide, weights.back()});
  }
  const Mesh mesh = Mesh::of_shape({4}, {"tp"});
  const Ties ties(graph);
  const auto layouts = ParameterSplitter(ties).split(mesh.whole_axis(0)).layouts;
  for (size_t index = 0; index < weights.size(); ++index) {
    EXPECT_EQ(to_string(*layouts.at(weights[index]), mesh),
              index % 2 == 0 ? "[8, 30 over tp]" : "[30 over tp, 8]");
  }
}

TEST(SampleMixing, OnlyAlongTheBatch) {
  Graph graph;
  const int input = add_input(graph, {4, 8}, false);
  const int within = add_node(graph, "_softmax", {input}, {{"dim", 1}});
  const int across = add_node(graph, "cumsum", {input}, {{"dim", 0}});
  const RowFlow flow = follow_rows(graph, {});
  EXPECT_FALSE(flow.is_crossed[within]);
  EXPECT_TRUE(flow.is_crossed[across]);
}

TEST(Degrees, Parse) {
  EXPECT_EQ(degrees_matching("tp=2, dp=3", 6)[0], (Degrees{3, 2}));
  EXPECT_EQ(degrees_matching("auto,tp=2,pp=1", 8)[0], (Degrees{4, 2}));
  EXPECT_EQ(degrees_matching("auto,dp=2", 8)[0], (Degrees{2, 4}));
  EXPECT_EQ(to_string(degrees_matching("auto,pp=4", 8)[0]), "pp=4,dp=2");
  // Twelve is 2 x 2 x 3, and each factor goes to one of four degrees.
  EXPECT_EQ(degrees_matching("auto", 12).size(), 10 * 4);
  EXPECT_EQ(degrees_matching("auto,tp=6,dp=1", 12),
            (std::vector<Degrees>{{1, 6, 2, 1}, {1, 6, 1, 2}}));
  EXPECT_EQ(degrees_matching("tp=6,dp=2", 12).size(), 1);
  for (const char* wrong : {"", "tp", "tp=", "tp=0", "tp=4x", "xp=4", "tp=2,tp=2", "tp=2", "ep=4",
                            "tp=4,ep=2", "auto,tp=3", "tp=99999999999"}) {
    EXPECT_THROW(degrees_matching(wrong, 4), Error) << wrong;
  }
}

}  // namespace
}  // namespace shardwright::testing
