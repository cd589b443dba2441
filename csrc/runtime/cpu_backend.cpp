// Compiled once per instruction set, with TP_ISA naming its namespace.
#include <cstdlib>
#include <new>

#include "kernels.h"
#include "runtime/cpu_team.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace treeproj::TP_ISA {
namespace {

constexpr Index kCacheLine = 64;

int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Flattened, or GCC leaves the lambdas of inner loops as calls. That stops at a TP_INLINE function,
// so those that take a large lambda, as the Team's loops do, are not TP_INLINE.
template <class K>
#ifndef TP_SANITIZED  // it would double the time to compile
[[gnu::flatten, gnu::noinline]]
#endif
void run_range(const K& kernel, char* scratch, Index first, Index end) {
  Team team(scratch);
  const K local = kernel;  // so that stores cannot alias the views' fields
  for (Index item = first; item < end; ++item) local.run(team, item);
}

template <class K>
void run_items(const K& kernel, const Launch& launch) {
  const Index items = kernel.items();
  const Index grain = larger<Index>(kernel.grain(), 1);
  const int threads = items > grain ? launch.threads : 1;
  const Index bytes = round_up(K::kCpuScratchCopies * kernel.scratch_bytes() + 1, kCacheLine);
  char* scratch = static_cast<char*>(std::aligned_alloc(kCacheLine, bytes * threads));
  if (!scratch) throw std::bad_alloc();
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
#endif
  for (Index first = 0; first < items; first += grain) {
    run_range(kernel, scratch + bytes * thread_number(), first, smaller(first + grain, items));
  }
  std::free(scratch);
}

}  // namespace

void run(int index, const void* kernel, const Launch& launch) {
  Kernels::each([&]<class K>(int candidate) {
    if (candidate == index) run_items(*static_cast<const K*>(kernel), launch);
  });
}

}  // namespace treeproj::TP_ISA
