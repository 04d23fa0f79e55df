#pragma once

// Compiles a function once for each width of vectors, of which the loader picks the widest that the
// processor has. ThreadSanitizer is not ready by then, and GCC knows these levels since version 12.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && __GNUC__ >= 12
#define SHARDWRIGHT_WIDEST_VECTORS \
  [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define SHARDWRIGHT_WIDEST_VECTORS
#endif
