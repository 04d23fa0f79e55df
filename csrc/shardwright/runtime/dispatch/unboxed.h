#pragma once

#include <set>
#include <string>

namespace torch {
class Library;
}

namespace shardwright {

// Registers typed kernels for the commonest operators, and returns their full names. They serve the
// calls that need nothing but a known decision, and pass all others to the boxed kernel. Boxing a
// tensor that Python holds takes the interpreter's lock twice, which is most of what they save.
std::set<std::string> register_unboxed_kernels(torch::Library& below_autograd,
                                               torch::Library& at_autograd);

}  // namespace shardwright
