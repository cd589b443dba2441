// The Team on a GPU, and how items are laid over a grid. See cpu_team.h for the interface.
// `Thread` supplies the hardware primitives, so that the emulator runs this very code.
#pragma once

#include "runtime/math.h"

namespace treeproj {

inline constexpr int kWarp = 32;
// The opt-in limit of sm_86 and sm_89. A T4 has 64 KB, which only states over 8,160 wide exceed.
inline constexpr Index kMaxSharedBytes = 99 * 1024;
// Blocks stride over the items, so the grid need not grow past this.
inline constexpr Index kMaxBlocks = 1 << 20;
// A block-wide team reduces through one 8-byte slot a warp, at the start of shared memory.
inline constexpr Index kReductionBytes = 8 * kWarp;

struct Geometry {
  Index items, blocks;
  int teams;  // in a block
  int threads;
  Index team_bytes, shared_bytes;
};

template <class K>
Geometry geometry_of(const K& kernel) {
  static_assert(K::kLanes % kWarp == 0 && K::kLanes > 0 && K::kLanes <= 1024);
  kernel.check_for_gpu();
  Geometry geometry{};
  geometry.items = kernel.items();
  geometry.team_bytes = round_up(kernel.scratch_bytes(), 16);
  const bool four_fit = kReductionBytes + 4 * geometry.team_bytes <= kMaxSharedBytes / 2;
  geometry.teams = K::kLanes == kWarp && four_fit ? 4 : 1;
  geometry.threads = geometry.teams * K::kLanes;
  geometry.shared_bytes = kReductionBytes + geometry.teams * geometry.team_bytes;
  geometry.blocks = smaller(ceil_div(geometry.items, geometry.teams), kMaxBlocks);
  require(geometry.shared_bytes <= kMaxSharedBytes, "the input needs too much GPU shared memory");
  return geometry;
}

template <class Thread, int Lanes>
class GpuTeam {
 public:
  static constexpr int kPack = 1;
  static constexpr bool kGpu = true;
  using Pack = float;

  TP_BODY GpuTeam(Thread& thread, char* reduction, char* scratch)
      : thread_(thread), reduction_(reduction), scratch_(scratch) {}

  TP_BODY int lane() const { return thread_.index() % Lanes; }
  TP_BODY static constexpr int lanes() { return Lanes; }
  TP_BODY bool leader() const { return lane() == 0; }

  TP_BODY void sync() {
    if constexpr (Lanes == kWarp) {
      thread_.sync_warp();
    } else {
      thread_.sync_block();
    }
  }

  template <class T>
  TP_BODY T* scratch() const {
    return reinterpret_cast<T*>(scratch_);
  }

  template <class T>
  TP_BODY T sum(T value) {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  template <class T>
  TP_BODY T max(T value) {
    return reduce(value, [](T a, T b) { return larger(a, b); });
  }
  template <class T>
  TP_BODY T min(T value) {
    return reduce(value, [](T a, T b) { return smaller(a, b); });
  }

  template <class Body>
  TP_BODY void each(Index count, Body&& body) {
    for (Index i = lane(); i < count; i += Lanes) body(i);
  }

  template <class Body>
  TP_BODY void each_pack(Index count, Body&& body) {
    across(count, body);
  }

  template <class Body>
  TP_BODY void across(Index count, Body&& body) {
    each(count, [&](Index i) { body(Cursor<float>{i}); });
  }

  template <class Term>
  TP_BODY float sum_across(Index count, Term&& term) {
    float total = 0;
    across(count, [&](auto at) { total += term(at); });
    return sum(total);
  }

  template <class Stored>
  TP_BODY float dot(const Stored* a, const Stored* b, Index count) {
    // Lanes read different rows, so each takes 16 bytes a load where the rows allow it.
    constexpr int kWide = 16 / sizeof(Stored);
    using Run = Wide<Stored, kWide>;
    float total = 0;
    Index i = 0;
    if ((reinterpret_cast<std::uintptr_t>(a) | reinterpret_cast<std::uintptr_t>(b)) % 16 == 0) {
      for (; i + kWide <= count; i += kWide) {
        const Run x = *reinterpret_cast<const Run*>(a + i);
        const Run y = *reinterpret_cast<const Run*>(b + i);
        for (int j = 0; j < kWide; ++j)
          total += load<float>(x.parts + j) * load<float>(y.parts + j);
      }
    }
    for (; i < count; ++i) total += load<float>(a + i) * load<float>(b + i);
    return total;
  }

  // Over each run of `count` lanes, a power of two, within a warp. The whole warp must call it.
  TP_BODY float sum_among(int count, float value) {
    for (int bit = 1; bit < count; bit *= 2) value += thread_.shuffle_xor(value, bit);
    return value;
  }

  TP_BODY static float total_of(float pack) { return pack; }
  TP_BODY static float largest_of(float pack) { return pack; }

 private:
  template <class T, class Combine>
  TP_BODY T reduce(T value, Combine combine) {
    static_assert(sizeof(T) <= 8);
    for (int bit = kWarp / 2; bit > 0; bit /= 2) {
      value = combine(value, thread_.shuffle_xor(value, bit));
    }
    if constexpr (Lanes > kWarp) {
      T* slots = reinterpret_cast<T*>(reduction_);
      if (lane() % kWarp == 0) slots[lane() / kWarp] = value;
      sync();
      value = slots[0];
      for (int warp = 1; warp < Lanes / kWarp; ++warp) value = combine(value, slots[warp]);
      sync();
    }
    return value;
  }

  Thread& thread_;
  char* reduction_;
  char* scratch_;
};

// What one GPU thread does for a launch.
template <class K, class Thread>
TP_BODY void run_thread(const K& kernel, const Geometry& geometry, Thread& thread, char* shared) {
  const int slot = thread.index() / K::kLanes;
  GpuTeam<Thread, K::kLanes> team(thread, shared,
                                  shared + kReductionBytes + slot * geometry.team_bytes);
  const Index step = geometry.blocks * geometry.teams;
  for (Index item = thread.block() * geometry.teams + slot; item < geometry.items; item += step) {
    kernel.run(team, item);
    team.sync();  // the next item reuses the scratch
  }
}

}  // namespace treeproj
